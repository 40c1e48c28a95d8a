"""What the kernels need to know about the GPU that they are built for."""

from typing import Any, NamedTuple

import jax

OLDEST, HOPPER = (8, 0), (9, 0)  # compute capabilities
# The most KiB of shared memory that a thread block can have, from CUDA's programming guide.
_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}
_LEAST_SHARED_KIB = 99  # on all the others


def default_device() -> Any:
    configured = jax.config.jax_default_device
    if configured is None or isinstance(configured, str):
        return jax.local_devices(backend=configured)[0]
    return configured


def capability() -> tuple[int, ...] | None:
    """The default device's compute capability, if it is an NVIDIA GPU."""
    name = getattr(default_device(), "compute_capability", "")
    return tuple(map(int, name.split("."))) if name[:1].isdigit() else None  # AMD's: "gfx942"


class Chip(NamedTuple):
    capability: tuple[int, ...]

    @classmethod
    def current(cls) -> "Chip":
        """Without a GPU it is Hopper, which Mosaic also assumes."""
        return cls(capability() or HOPPER)

    @property
    def is_hopper(self) -> bool:
        """Only Hopper has the asynchronous matrix product, `wgmma`."""
        return self.capability == HOPPER

    def specialises_warps(self, interpret: bool) -> bool:
        """Whether to choose a kernel whose warpgroups wait for each other.

        The interpreter runs each on a thread. Those do not see `jax.enable_x64`, fail on a mesh,
        and can hang unless XLA has four threads of its own, as it does with four CPU devices.
        """
        if not interpret:
            return self.is_hopper
        is_plain = jax.sharding.get_abstract_mesh().empty and not jax.enable_x64.value
        return self.is_hopper and is_plain and jax.local_device_count("cpu") >= 4

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= HOPPER

    @property
    def shared_bytes(self) -> int:
        return _SHARED_KIB.get((self.capability[0], self.capability[1]), _LEAST_SHARED_KIB) * 1024
