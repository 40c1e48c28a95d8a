"""How a model's arrays are sharded over a mesh."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jax_infer.parallel.tensor_parallel import REPLICATED, ShardedAxis, TensorParallel, Units

# By attribute: a parameter's sharded axis, or those of the parameters of one of Flax's modules.
# None there is one that stays whole.
ShardedAxes: TypeAlias = dict[str, ShardedAxis | Mapping[str, ShardedAxis | None]]


class Shardable(nnx.Module):
    """A module that says how a mesh shards its parameters. Those it leaves out are replicated."""

    # Attributes that hold a fused `Linear`. On a mesh its outputs are reordered, and those of an
    # adapter around it would not be.
    _fused_projections: ClassVar[tuple[str, ...]] = ()

    def _sharded_axes(self) -> ShardedAxes:
        return {}

    def _units(self) -> Iterable[Units]:
        """The heads and the like that have to divide among the devices."""
        axes = jax.tree.leaves(self._sharded_axes(), lambda x: isinstance(x, ShardedAxis))
        return (units for sharded in axes for units in sharded.parts)


def sharded_axes_of(model: nnx.Module, tp: TensorParallel) -> dict[str, ShardedAxis]:
    """For each parameter that a mesh shards, by its dotted path in the model's state."""
    if tp.mesh is None:
        return {}
    by_identity: dict[int, ShardedAxis] = {}  # since a parameter may have several paths
    for path, module in _shardable_modules(model).items():
        for name in module._fused_projections:
            if not isinstance(part := getattr(module, name), Shardable):
                raise _cannot_shard((*path, name), part)
        for name, axes in module._sharded_axes().items():
            if (part := getattr(module, name)) is not None:
                by_identity |= _by_parameter(part, axes, (*path, name))
    variables = ((".".join(map(str, path)), id(node)) for path, node in nnx.iter_graph(model))
    return {name: by_identity[key] for name, key in variables if key in by_identity}


def _shardable_modules(model: nnx.Module) -> dict[tuple[Any, ...], Shardable]:
    return {path: m for path, m in nnx.iter_modules(model) if isinstance(m, Shardable)}


def _by_parameter(
    part: Any, axes: ShardedAxis | Mapping[str, ShardedAxis | None], path: tuple[Any, ...]
) -> dict[int, ShardedAxis]:
    if isinstance(axes, ShardedAxis):
        return {id(part): axes}
    found = {id(getattr(part, key, None)): sharded for key, sharded in axes.items()}
    variables = {id(node) for _, node in nnx.iter_graph(part) if isinstance(node, nnx.Variable)}
    if variables - found.keys() and any(own and own.rearranges for own in axes.values()):
        raise _cannot_shard(path, part)
    return {key: sharded for key, sharded in found.items() if sharded and key in variables}


def _cannot_shard(path: tuple[Any, ...], module: Any) -> ValueError:
    return ValueError(
        f"a mesh cannot divide {'.'.join(map(str, path))}, which is a {type(module).__name__} with "
        "parameters of its own: merge them into its weights first"
    )


def check_divides(model: nnx.Module, tp: TensorParallel) -> None:
    layers = _shardable_modules(model).values()
    units = list(dict.fromkeys(u._replace(width=1) for layer in layers for u in layer._units()))
    if uneven := [f"{u.number} {u.name}" for u in units if not u.divide_among(tp.size)]:
        most = min(u.number for u in units if u.if_uneven == "refuse")
        sizes = [str(n) for n in range(1, most + 1) if all(u.divide_among(n) for u in units)]
        raise ValueError(
            f"a mesh of {tp.size} devices does not divide this model's "
            f"{' or its '.join(uneven)}: the sizes that would are {', '.join(sizes)}"
        )


def shard(
    read: Callable[[slice], Any], sharded: ShardedAxis, device: int, devices: int, xp: Any
) -> Any:
    """One device's shard of an array. `read` takes a slice of the axis. `xp` is NumPy or jnp."""
    part = xp.concatenate(
        [read(span) for span in sharded.spans(device, devices)], axis=sharded.axis
    )
    padding = [(0, 0)] * part.ndim
    padding[sharded.axis] = 0, sum(sharded.widths(devices)) - part.shape[sharded.axis]
    return xp.pad(part, padding)


def from_host(
    read: Callable[[slice], np.ndarray], like: Any, sharded: ShardedAxis, tp: TensorParallel
) -> jax.Array:
    """A sharded array. Each process reads only the shards of its own devices."""
    shape, width = list(like.shape), sum(sharded.widths(tp.size))
    shape[sharded.axis] = width * tp.size

    def own(index: Any) -> np.ndarray:
        return shard(read, sharded, (index[sharded.axis].start or 0) // width, tp.size, np)

    return jax.make_array_from_callback(tuple(shape), tp.sharding(sharded.axis % len(shape)), own)


def from_device(x: jax.Array, sharded: ShardedAxis, tp: TensorParallel) -> jax.Array:
    """A sharded array from one in any sharding. For a moment, each device holds all of it."""
    return _own_shard(resharded(x, tp.sharding()), sharded=sharded, tp=tp)


@functools.partial(jax.jit, static_argnames=("sharded", "tp"))
def _own_shard(x: jax.Array, *, sharded: ShardedAxis, tp: TensorParallel) -> jax.Array:
    axis = sharded.axis % x.ndim

    def of(device: int, whole: jax.Array) -> jax.Array:
        return shard(
            lambda s: lax.slice_in_dim(whole, s.start, s.stop, axis=axis),
            sharded,
            device,
            tp.size,
            jnp,
        )

    def own(whole: jax.Array) -> jax.Array:
        branches = [functools.partial(of, device) for device in range(tp.size)]
        return lax.switch(lax.axis_index(tp.spec(0)[0]), branches, whole)

    return tp.shard_map(own, in_axes=REPLICATED, out_axes=axis)(x)


def resharded(x: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """`jax.device_put`, which alone would join an array's shards on the host."""
    if isinstance(x, jax.Array):
        if x.sharding.is_equivalent_to(sharding, x.ndim):
            return jax.device_put(x, sharding)
        if not x.is_fully_replicated:
            assert isinstance(x.sharding, jax.sharding.NamedSharding)
            with jax.set_mesh(None):
                x = _gatherer(x.sharding.mesh)(x)
        x = x.addressable_data(0)
    if sharding.is_fully_addressable:
        return jax.device_put(x, sharding)
    # From one process's array to a mesh of several, JAX 0.11's `device_put` makes a broken array.
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    with jax.set_mesh(None):
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


@functools.cache
def _gatherer(mesh: Any) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(lambda x: x, out_shardings=jax.sharding.NamedSharding(mesh, jax.P()))
