"""From what `LLM` was given to a model, with the settings that came with it."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_infer.checkpoint.files import GENERATION, Checkpoint
from jax_infer.engine.cache.capacity import model_len
from jax_infer.engine.options import EngineOptions
from jax_infer.engine.runner.model_info import ModelInfo, model_info_of
from jax_infer.engine.runner.weights import Weights
from jax_infer.layers.quantized import matrices_of
from jax_infer.models.adapters import AdapterLayout, add_slots
from jax_infer.models.decoder import Decoder, check_vocabulary
from jax_infer.models.eagle3 import is_head
from jax_infer.models.pretrained import read_model, wanted_dtype
from jax_infer.ops.checks import refuse, token_id_set
from jax_infer.ops.implementation import default_device
from jax_infer.ops.rope.scalings import Lengths
from jax_infer.parallel.devices import Devices
from jax_infer.parallel.layout import check_divides
from jax_infer.parallel.tensor_parallel import TensorParallel
from jax_infer.text.tokenizer import Tokenizer


class Draft(NamedTuple):
    pair: Callable[[Any, Any], Any]  # makes a `Drafter` of the target and `model`
    model: Any = None
    is_laid_out: bool = False


@dataclasses.dataclass(frozen=True)
class Loaded:
    model: Any  # from a checkpoint, its arrays are laid out for the mesh
    info: ModelInfo
    devices: Devices
    max_model_len: int
    checkpoint: Checkpoint | None = None
    generation_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    draft: Draft | None = None
    adapters: AdapterLayout | None = None

    def place_weights(self) -> Weights:
        with self.devices.scope():
            weights = Weights(self.model, self.devices, is_laid_out=self.checkpoint is not None)
            if self.adapters:  # which compiles what loading an adapter takes
                weights.load_adapter(0, self.adapters.arrays({}))
            if self.draft:
                weights.add_draft(*self.draft)
            return weights

    def tokenizer(self, source: str | os.PathLike[str] | None, longest: int) -> Tokenizer | None:
        """From `source`, or else the checkpoint's own, if it has one."""
        if source is not None:
            return Tokenizer(Checkpoint(source), longest)
        if self.checkpoint and self.checkpoint.has("tokenizer.json"):
            return Tokenizer(self.checkpoint, longest)
        return None

    def eos_token_ids(self, tokenizer: Tokenizer | None) -> tuple[int, ...]:
        """Tuning a base model often changes the tokenizer's and not the config's, so both count."""
        vocab_size, more = self.info.vocab_size, tokenizer.eos_token_ids() if tokenizer else ()
        ids = *self.info.eos_token_ids, *(token for token in more if token < vocab_size)
        return token_id_set("eos_token_ids", ids, vocab_size)


def load_replicas(source: Any, options: EngineOptions) -> list[Loaded]:
    replicas, revision = [], options.revision
    for mesh, device in _placements(options):
        place, to_fp8 = (revision, mesh, device), options.quantization is not None
        loaded = load(source, options.dtype, options.max_model_len, *place, to_fp8=to_fp8)
        replicas.append(_with_adapter_slots(loaded, options) if options.enable_lora else loaded)
        if checkpoint := replicas[0].checkpoint:  # in case a branch moves meanwhile
            revision = checkpoint.commit
    return replicas


def _with_adapter_slots(loaded: Loaded, options: EngineOptions) -> Loaded:
    _check_built_in("enable_lora", loaded.model)
    tp = loaded.devices.tp if loaded.checkpoint else TensorParallel()
    with jax.set_mesh(None), jax.default_device(loaded.devices.local):
        layout = add_slots(loaded.model, options.max_loras, options.max_lora_rank, tp)
    return dataclasses.replace(loaded, adapters=layout)


def _check_built_in(option: str, model: Any) -> None:
    if not isinstance(model, Decoder):
        raise ValueError(f"{option} needs a checkpoint, or one of the families in jax_infer.models")


def _placements(options: EngineOptions) -> list[tuple[Mesh | None, Any]]:
    """For each replica, a mesh or a device."""
    replicas, each = options.data_parallel_size, options.tensor_parallel_size
    if replicas == each == 1:
        return [(options.mesh, None)]
    devices = jax.local_devices(backend=default_device().platform)
    if replicas * each > len(devices):
        raise ValueError(
            f"data_parallel_size={replicas} with tensor_parallel_size={each} needs "
            f"{replicas * each} devices, and JAX finds {len(devices)}"
        )
    if each == 1:
        return [(None, device) for device in devices[:replicas]]
    return [(Mesh(devices[i * each :][:each], ("model",)), None) for i in range(replicas)]


def load(
    source: Any,
    dtype: DTypeLike,
    max_model_len: int | None,
    revision: str | None = None,
    mesh: Mesh | None = None,
    device: Any = None,
    *,
    to_fp8: bool = False,
) -> Loaded:
    """Without a mesh or a device, a built model stays where it is."""
    wanted = wanted_dtype(dtype)
    if isinstance(source, nnx.Module):
        if revision is not None:
            raise refuse("revision", "None for a model that is already built", revision)
        devices = Devices(mesh, None if mesh else device or _device_of(source))
        if isinstance(source, Decoder):
            check_vocabulary(source)
        check_divides(source, devices.tp)
        model = nnx.clone(source)  # with the same arrays
        model.eval()
        with jax.set_mesh(None):
            info = model_info_of(model)
        if wanted is not None and wanted != info.dtype:
            raise refuse("dtype", f"'auto' or the model's own, {info.dtype}", wanted.name)
        if to_fp8:
            _check_built_in("quantization", model)
            for matrix in matrices_of(model).values():
                matrix.to_fp8()
        lengths = Lengths(info.max_positions, info.max_positions)
        return Loaded(model, info, devices, model_len(max_model_len, lengths))
    if not isinstance(source, str | os.PathLike):
        raise refuse("model", "a hub name, a folder or an nnx.Module", source)

    devices, checkpoint = Devices(mesh, device), Checkpoint(source, revision)
    if is_head(checkpoint.json("config.json")):
        raise ValueError(
            f"{checkpoint.name} is a draft head and no whole model: give it as the model of "
            "speculative_config"
        )

    length = functools.partial(model_len, max_model_len)
    with jax.set_mesh(None), jax.default_device(devices.local):
        model = read_model(checkpoint, wanted, length, devices.tp, to_fp8=to_fp8)
    generation = checkpoint.json(GENERATION)
    return Loaded(model, model_info_of(model), devices, model.max_positions, checkpoint, generation)


def _device_of(model: nnx.Module) -> Any:
    arrays = (x for x in jax.tree.leaves(nnx.state(model)) if isinstance(x, jax.Array))
    sets = [x.sharding.device_set for x in arrays if not isinstance(x, jax.core.Tracer)]
    if (most := max(map(len, sets), default=1)) > 1:
        raise ValueError(f"this model's arrays lie on {most} devices: pass their mesh=")
    return next(iter(sets[0])) if sets else None
