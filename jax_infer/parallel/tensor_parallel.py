"""Tensor parallelism: which part of an array each device holds, and running a function on parts.

XLA divides the matrix products and adds up their results. What lies between them, kernels included,
runs on each device's own heads.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jax_infer.ops.checks import refuse


@dataclasses.dataclass(frozen=True)
class TensorParallel:
    """Over every device of a mesh, whatever its axes. Without a mesh, there is one device."""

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
        """For an array that is divided along `axis`, or if that is None, whole on each device."""
        if axis is None or self.mesh is None:
            return jax.P()
        return jax.P(*[None] * axis, self.mesh.axis_names)

    def sharding(self, axis: int | None = None) -> NamedSharding:
        assert self.mesh is not None
        return NamedSharding(self.mesh, self.spec(axis))

    def shard_map(
        self, function: Callable[..., Any], in_axes: Any = None, out_axes: Any = None
    ) -> Callable[..., Any]:
        """`function` on each device's part of its arguments. Axes are given as to `jax.vmap`."""
        if self.mesh is None:
            return function
        ins, outs = jax.tree.map(self.spec, (in_axes, out_axes), is_leaf=lambda axis: axis is None)
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )


def gathered(logits: jax.Array) -> jax.Array:
    """From each device's columns, in the engine's mesh. XLA would rather gather the weights."""
    columns = jax.P(None, jax.sharding.get_abstract_mesh().axis_names)
    return lax.with_sharding_constraint(lax.with_sharding_constraint(logits, columns), jax.P())


class Units(NamedTuple):
    """So many heads, groups or the like along an axis, each of which stays on one device."""

    name: str
    number: int
    width: int = 1
    if_uneven: Literal["refuse", "repeat", "pad"] = "refuse"

    def suit(self, devices: int) -> bool:
        repeats = self.if_uneven == "repeat" and devices % self.number == 0
        return self.number % devices == 0 or repeats or self.if_uneven == "pad"

    def on_each(self, devices: int) -> int:
        return -(-self.number // devices)

    def first(self, device: int, devices: int) -> int:
        if self.if_uneven == "pad":
            return min(device * self.on_each(devices), self.number)
        return device * self.number // devices


class ShardedAxis(NamedTuple):
    """An axis that is some runs of units, one after another. A device gets its share of each."""

    axis: int  # counted from the end, so that layers may be stacked
    runs: tuple[Units, ...]

    @property
    def length(self) -> int:
        return sum(run.number * run.width for run in self.runs)

    @property
    def rearranges(self) -> bool:
        """Whether the devices' shares, one after another, may differ from the whole axis."""
        return len(self.runs) > 1 or self.runs[0].if_uneven != "refuse"

    def widths(self, devices: int) -> list[int]:
        return [run.on_each(devices) * run.width for run in self.runs]

    def spans(self, device: int, devices: int) -> list[slice]:
        """Where one device's share lies in the whole axis. Padding would come after it."""
        spans, start = [], 0
        for run, width in zip(self.runs, self.widths(devices), strict=True):
            first, end = (
                start + run.first(device, devices) * run.width,
                start + run.number * run.width,
            )
            spans.append(slice(first, min(first + width, end)))
            start = end
        return spans
