"""The one place that chooses between an op's jnp version and its kernel."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jax_infer.ops.checks import refuse
from jax_infer.ops.sharding import has_auto_axes, on_each_device
from pallas_kernels.common import chip
from pallas_kernels.common.chip import default_device

Implementation: TypeAlias = Literal["xla", "pallas", "interpret"]
# "pallas_on_gpu" is the default's choice: arrays on the CPU of a GPU machine still get XLA.
Choice: TypeAlias = Implementation | Literal["pallas_on_gpu"]

_KERNELS_NEED_JAX = (0, 11, 2)
_UNTESTED = (
    "the kernels should work on it, but have run only on an H100 and an H200. Turn them on with "
    'implementation="pallas" (--implementation pallas), and check them with `make test-kernels` '
    "in a checkout of jax_infer."
)


def version_obstacle() -> str | None:
    if jax.__version_info__ < _KERNELS_NEED_JAX:
        return f"the kernels need JAX 0.11.2 or newer (so Python 3.12), not {jax.__version__}"
    return None


def device_obstacle() -> str | None:
    if (chip.capability() or ()) < chip.OLDEST:
        kind = default_device().device_kind
        return f"the kernels need an NVIDIA GPU of compute capability 8.0 or more, not {kind}"
    return None


def is_tested() -> bool:
    """Whether the kernels have run on this kind of GPU, and so are its default."""
    return chip.Chip.current().is_hopper


def choose(
    op: str, requested: Implementation | None, *, limit: str | None = None, faster: bool = True
) -> Choice:
    """How to run `op`, whose kernel cannot take these shapes if there is a `limit`."""
    if requested not in (None, *get_args(Implementation)):
        raise refuse("implementation", "None, 'xla', 'pallas' or 'interpret'", requested)
    if requested == "xla":
        return "xla"
    obstacle = version_obstacle() or (None if requested == "interpret" else device_obstacle())
    if requested is not None:
        if reason := obstacle or limit:
            raise ValueError(f"implementation={requested!r} cannot run {op}: {reason}")
        return requested
    if not (obstacle or is_tested()):
        obstacle = _UNTESTED
    if obstacle and default_device().platform == "gpu":
        _say_once(f"jax_infer runs through XLA on this GPU: {obstacle}")
    return "pallas_on_gpu" if faster and not (obstacle or limit) else "xla"


def check_interpreter(op: str, interpret: bool) -> None:
    """For a kernel whose warpgroups wait for each other."""
    if not chip.Chip.current().specialises_warps(interpret):
        raise ValueError(
            f"implementation='interpret' cannot run {op} on a mesh, under jax.enable_x64, "
            "or with fewer than four CPU devices (JAX_NUM_CPU_DEVICES=4)"
        )


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("jax_infer").warning(message)


def run(
    choice: Choice,
    xla: Callable[..., Any],
    kernel: Callable[..., Any],
    per_row: tuple[Any, ...],
    shared: tuple[Any, ...] = (),
) -> Any:
    """`xla` or `kernel` of `(*per_row, *shared)`, in a form that JAX can transform.

    The arrays of `per_row` and the results have a leading axis of independent rows. `vmap` folds
    its own axis into that one, or loops if there are none. Derivatives are those of `xla`.
    """

    def on_one_device(*arrays: Any) -> Any:
        return _run(choice, xla, kernel, arrays[: len(per_row)], arrays[len(per_row) :])

    return on_each_device(on_one_device, per_row, shared)


def _run(
    choice: Choice,
    xla: Callable[..., Any],
    kernel: Callable[..., Any],
    per_row: tuple[Any, ...],
    shared: tuple[Any, ...],
) -> Any:
    if choice != "xla" and has_auto_axes((per_row, shared)):
        if choice != "pallas_on_gpu":
            raise ValueError(
                f"implementation={choice!r} cannot tell how these arrays are sharded: call it "
                "inside jax.shard_map, or for rows that are independent, use Explicit mesh axes"
            )
        choice = "xla"
    if choice == "xla" or (per_row and not len(per_row[0])):
        return xla(*per_row, *shared)

    @custom_vmap
    def launch(per_row: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
        bound = functools.partial(kernel, interpret=choice == "interpret")
        if choice == "pallas_on_gpu":
            return lax.platform_dependent(*per_row, *shared, cuda=bound, default=xla)
        return bound(*per_row, *shared)

    @launch.def_vmap
    def _(size: int, mapped: list[Any], per_row: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
        def spread(x: jax.Array, is_mapped: bool) -> jax.Array:
            return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

        per_row = jax.tree.map(spread, per_row, mapped[0])
        if any(jax.tree.leaves(mapped[1])):
            shared = jax.tree.map(spread, shared, mapped[1])
            out = lax.map(lambda args: launch(*args), (per_row, shared))
        else:
            rows = per_row[0].shape[:2]
            out = _run(choice, xla, kernel, jax.tree.map(_fold, per_row), shared)
            out = jax.tree.map(lambda x: x.reshape(*rows, *x.shape[1:]), out)
        return out, jax.tree.map(lambda _: True, out)

    differentiable = jax.custom_jvp(lambda per_row, shared: launch(per_row, shared))
    differentiable.defjvp(functools.partial(jax.jvp, lambda rows, rest: xla(*rows, *rest)))
    return differentiable(per_row, shared)


def _fold(x: jax.Array) -> jax.Array:
    return lax.collapse(x, 0, 2)
