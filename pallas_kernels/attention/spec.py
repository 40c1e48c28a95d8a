"""The static options of an attention layer."""

from typing import NamedTuple


class AttentionSpec(NamedTuple):
    """Passed whole from the layer down to the kernels, so a new option changes no signature."""

    scale: float  # of q . k
    sliding_window: int | None = None  # how many keys a query sees, its own included
    logits_soft_cap: float | None = None  # scores become `cap * tanh(score / cap)`
