"""What a model is given on one step."""

import dataclasses

import jax
from jaxtyping import Array, Int32

from jax_infer.ops.implementation import Implementation


@dataclasses.dataclass(frozen=True)
class Prefill:
    """The tokens are whole prompts, one after another."""

    segment_ids: Int32[Array, "tokens"]


@dataclasses.dataclass(frozen=True)
class Decode:
    """Each token is the latest of its own sequence, whose other tokens are in the cache."""

    page_table: Int32[Array, "tokens max_pages"]
    seq_lens: Int32[Array, "tokens"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """One packed run of tokens. Padding has position and slot -1."""

    token_ids: jax.Array
    positions: jax.Array
    slots: jax.Array  # where each token's keys and values go in the caches
    phase: Prefill | Decode
    implementations: dict[str, Implementation]  # by the op's name
