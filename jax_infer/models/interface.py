"""What `LLM` asks of a model."""

from typing import Any, Protocol

from jaxtyping import Array, Float

from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import Batch


class Model(Protocol):
    """An `nnx.Module` with these members runs in `LLM`. It need not inherit from this.

    Tokens may meet only in `Attention`, `Mamba2Mixer` and `GatedDeltaNet`, and know their place
    only by `batch.positions`. An optional attribute `eos_token_ids` lists the tokens that stop it.
    For an `Eagle3` head to draft for it, it also needs the built-in models' `hidden_states`.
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
