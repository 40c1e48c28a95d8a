"""Tensor parallelism: which part of an array each device holds, and running a function on parts.

XLA partitions the matrix products and inserts the all-reduces. Everything between two products,
kernels included, runs in a `shard_map` on each device's own heads.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jax_infer.ops.checks import refuse

REPLICATED = None  # in place of an axis, for an array that each device has whole


@dataclasses.dataclass(frozen=True)
class TensorParallel:
    """Shards over all the devices of a mesh, whatever its axes. No mesh means one device."""

    mesh: Mesh | None = None

    @classmethod
    def over(cls, mesh: Mesh | None) -> Self:
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh) or mesh.empty:
            raise refuse("mesh", "a jax.sharding.Mesh with devices", mesh)
        return cls(Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names)))

    @property
    def size(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def spec(self, axis: int | None) -> PartitionSpec:
        """For an array that is sharded along `axis`, or replicated if that is None."""
        if axis is None or self.mesh is None:
            return jax.P()
        return jax.P(*[None] * axis, self.mesh.axis_names)

    def sharding(self, axis: int | None = None) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, self.spec(axis))

    def shard_map(
        self, function: Callable[..., Any], in_axes: Any = REPLICATED, out_axes: Any = REPLICATED
    ) -> Callable[..., Any]:
        """Runs `function` on each device's shards. The sharded axes are given as to `jax.vmap`."""
        if self.mesh is None:
            return function
        ins, outs = jax.tree.map(self.spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )


def all_gather_logits(logits: jax.Array) -> jax.Array:
    """Gather each device's columns of the logits. Left alone, XLA would gather the weights."""
    columns = jax.P(None, jax.sharding.get_abstract_mesh().axis_names)
    return lax.with_sharding_constraint(lax.with_sharding_constraint(logits, columns), jax.P())


class Units(NamedTuple):
    """A number of heads, groups or the like, each `width` entries wide and kept on one device."""

    name: str
    number: int
    width: int = 1
    if_uneven: Literal["refuse", "repeat", "pad"] = "refuse"

    def divide_among(self, devices: int) -> bool:
        repeats = self.if_uneven == "repeat" and devices % self.number == 0
        return self.number % devices == 0 or repeats or self.if_uneven == "pad"

    def per_device(self, devices: int) -> int:
        return -(-self.number // devices)

    def first(self, device: int, devices: int) -> int:
        if self.if_uneven == "pad":
            return min(device * self.per_device(devices), self.number)
        return device * self.number // devices


class ShardedAxis(NamedTuple):
    """An axis made of consecutive parts, such as q, k and v. A device gets a shard of each part."""

    axis: int  # counted from the end, so that layers may be stacked
    parts: tuple[Units, ...]

    @property
    def length(self) -> int:
        return sum(part.number * part.width for part in self.parts)

    @property
    def rearranges(self) -> bool:
        """Whether concatenating the devices' shards may give something else than the whole axis."""
        return len(self.parts) > 1 or self.parts[0].if_uneven != "refuse"

    def widths(self, devices: int) -> list[int]:
        return [part.per_device(devices) * part.width for part in self.parts]

    def spans(self, device: int, devices: int) -> list[slice]:
        """Where one device's shard lies in the whole axis. Padding would come after it."""
        spans, start = [], 0
        for part, width in zip(self.parts, self.widths(devices), strict=True):
            first, end = (
                start + part.first(device, devices) * part.width,
                start + part.number * part.width,
            )
            spans.append(slice(first, min(first + width, end)))
            start = end
        return spans
