"""What a model is given on one step."""

import dataclasses

from jaxtyping import Array, Bool, Int32

from jax_infer.ops.implementation import Implementation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """One packed run of tokens: each row's latest ones. Padding has position and slot -1."""

    token_ids: Int32[Array, "tokens"]
    positions: Int32[Array, "tokens"]
    slots: Int32[Array, "tokens"]  # where each token's keys and values go in the caches
    page_table: Int32[Array, "rows max_pages"]
    seq_lens: Int32[Array, "rows"]  # with this step's tokens, and 0 for an idle row
    query_lens: Int32[Array, "rows"] | None  # None on a decode step, where token i is row i's
    state_slots: Int32[Array, "rows"]  # where each row's Mamba2 states are, or -1 if it is idle
    implementations: dict[str, Implementation]  # by the op's name

    @property
    def resumes(self) -> Bool[Array, "rows"]:
        """Whether each row had tokens before this step. If not, its slot holds another's states."""
        return self.seq_lens > (1 if self.query_lens is None else self.query_lens)
