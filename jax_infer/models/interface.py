"""What `LLM` asks of a model, and what it can ask of the library's layers within one."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_infer.layers.batch import Batch
from jax_infer.parallel.tensor_parallel import ShardedAxis, Units

ShardedAxes: TypeAlias = dict[str, ShardedAxis | dict[str, ShardedAxis]]


@dataclasses.dataclass(frozen=True)
class CacheSize:
    """How large the engine wants its caches. A model passes it on to its layers' `create_cache`."""

    _pages: int
    _slots: int
    _state_dtype: DTypeLike = jnp.float32
    _devices: int = 1


class Model(Protocol):
    """An `nnx.Module` with these members runs in `LLM`. It need not inherit from this.

    Tokens may meet only in `Attention` and `Mamba2Mixer`, and know their place only by
    `batch.positions`. An attribute `eos_token_ids`, if there is one, lists the tokens that stop it.
    """

    max_positions: int  # the longest sequence that it can take

    def __call__(
        self, batch: Batch, caches: Any = None
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        """Each token's hidden state, and the new caches. Without caches, the layers get None."""

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        """From any of the hidden states, each by itself."""

    def create_caches(self, size: CacheSize) -> Any:
        """A pytree of what the layers' `create_cache(size)` give."""


class Kernel(NamedTuple):
    op: str
    limit: str | None  # why it cannot take a layer's shapes


class Layer(nnx.Module):
    """One of the library's modules, which the engine finds wherever it lies in a model."""

    def _kernels(self) -> Iterable[Kernel]:
        return ()

    def _sharded_axes(self) -> ShardedAxes:
        """How a mesh divides each parameter, or those of each module. Others stay whole."""
        return {}

    def _units(self) -> Iterable[Units]:
        """All that a mesh has to divide."""
        axes = jax.tree.leaves(
            self._sharded_axes(), is_leaf=lambda cut: isinstance(cut, ShardedAxis)
        )
        return (run for cut in axes for run in cut.runs)


def layers_in(model: nnx.Module) -> dict[tuple[Any, ...], Layer]:
    """By their paths."""
    return {path: module for path, module in nnx.iter_modules(model) if isinstance(module, Layer)}
