"""The static options of an attention layer."""

from typing import NamedTuple


class AttentionSpec(NamedTuple):
    """Passed whole from the layer down to the kernels, so a new option changes no signature."""

    scale: float  # of q . k
