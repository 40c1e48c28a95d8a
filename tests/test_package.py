"""What the package promises as a whole: its public names, and which way its imports run."""

import ast
import dataclasses
import inspect
import subprocess
import sys

import pytest

import jax_infer
from jax_infer import engine, models, ops, server, testing
from jax_infer.layers.recurrent.mixer import RecurrentMixer
from tests.support import ROOT

# A module may import from its own layer and those below. Those on one line are independent.
LAYERS = [
    ["pallas_kernels"],
    ["jax_infer.ops", "jax_infer.keywords", "jax_infer.progress", "jax_infer.import_time"],
    ["jax_infer.buckets", "jax_infer.sampling", "jax_infer.parallel"],
    ["jax_infer.layers"],
    ["jax_infer.checkpoint"],
    ["jax_infer.models", "jax_infer.text"],
    ["jax_infer.engine"],
    ["jax_infer.protocol", "jax_infer.evaluation"],
    ["jax_infer.server"],
    ["jax_infer.cli", "jax_infer.testing"],
]
MADE_BY_THE_LIBRARY = models.Model, engine.Stream, engine.RequestHandle, engine.UserTokenizer
IN_BOTH = set(jax_infer.__all__) & set(engine.__all__)
OF_THE_ENGINE = IN_BOTH - {"LLM", "as_completed"}  # and those two are listed as jax_infer's
SOURCES = [
    path
    for package in ("jax_infer", "pallas_kernels")
    for path in sorted((ROOT / package).rglob("*.py"))
    if not (path.parent.name == "jax_infer" and path.name.startswith("__"))
]


def layer(module):
    for height, names in enumerate(LAYERS):
        for name in names:
            if f"{module}.".startswith(f"{name}."):
                return height, name
    return None


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_run_one_way(path):
    own = layer(".".join(path.relative_to(ROOT).with_suffix("").parts))
    for module in imports(path):
        assert not module.startswith(("jax._src", "torch", "transformers"))
        assert own[1] in ("jax_infer.ops", "pallas_kernels") or "pallas_kernels" not in module
        if module.startswith(("jax_infer", "pallas_kernels")) and module != "jax_infer.__version__":
            assert layer(module) == own or layer(module)[0] < own[0], module


def test_importing_loads_no_flax_and_touches_nothing():
    program = """
import sys, jax
before = dict(jax.config.values)
from jax_infer import Buckets, ops, sample
assert "flax" not in sys.modules
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    )


def describe(name, thing):
    if inspect.isfunction(thing):
        yield f"{name}{signature(thing)}"
        return
    if not inspect.isclass(thing) or issubclass(thing, dict):
        yield name
        return
    fields = [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    if issubclass(thing, int):
        yield from (f"{name}.{member.name} = {member.value}" for member in thing)
        return
    yield (
        name
        if thing in MADE_BY_THE_LIBRARY or any(field.startswith("_") for field in fields)
        else f"{name}{signature(thing.__init__)}"
    )
    yield from (f"{name}.{field}" for field in fields if thing is models.Batch and field[0] != "_")
    inherited = vars(RecurrentMixer) if issubclass(thing, RecurrentMixer) else {}
    for member in sorted({*vars(thing), *inherited} - {*fields}):
        if member == "__call__" or not member.startswith("_"):
            value = getattr(thing, member)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def test_the_public_interface_is_the_pinned_one():
    """A line may be added to public_interface.txt, or gain a keyword. None may be taken away."""
    lines = [
        line
        for module in (jax_infer, ops, models, engine, server, testing)
        for name in module.__all__
        if (module is engine) == (name in OF_THE_ENGINE) or name not in IN_BOTH
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]
    assert lines == (ROOT / "tests" / "public_interface.txt").read_text().splitlines()
