"""How a model's arrays lie on a mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jax_infer.models.interface import layers_in
from jax_infer.parallel.tensor_parallel import ShardedAxis, TensorParallel


def sharded_axes_of(model: nnx.Module, tp: TensorParallel) -> dict[str, ShardedAxis]:
    """For each parameter that this library's layers divide, by its dotted path in the state."""
    if tp.mesh is None:
        return {}
    axes: dict[int, ShardedAxis] = {}  # by identity, since a parameter may have several paths
    for path, layer in layers_in(model).items():
        for name, own in layer._sharded_axes().items():
            if (part := getattr(layer, name)) is not None:
                axes |= _axes_within(part, own, ".".join([*map(str, path), name]))
    variables = ((".".join(map(str, path)), id(node)) for path, node in nnx.iter_graph(model))
    return {name: axes[key] for name, key in variables if key in axes}


def _axes_within(
    part: Any, axes: ShardedAxis | dict[str, ShardedAxis], name: str
) -> dict[int, ShardedAxis]:
    if isinstance(axes, ShardedAxis):
        return {id(part): axes}
    found = {id(getattr(part, key, None)): cut for key, cut in axes.items()}
    variables = {id(node) for _, node in nnx.iter_graph(part) if isinstance(node, nnx.Variable)}
    if variables - found.keys() and any(cut.rearranges for cut in axes.values()):
        raise ValueError(
            f"a mesh cannot divide {name}, which is a {type(part).__name__} with parameters of its "
            "own: merge them into its weights first"
        )
    return {key: cut for key, cut in found.items() if key in variables}


def check_divides(model: nnx.Module, tp: TensorParallel) -> None:
    layers = layers_in(model).values()
    units = list(dict.fromkeys(u._replace(width=1) for layer in layers for u in layer._units()))
    if uneven := [f"{u.number} {u.name}" for u in units if not u.suit(tp.size)]:
        most = min(u.number for u in units if u.if_uneven == "refuse")
        sizes = [str(n) for n in range(1, most + 1) if all(u.suit(n) for u in units)]
        raise ValueError(
            f"a mesh of {tp.size} devices does not divide this model's "
            f"{' or its '.join(uneven)}: the sizes that would are {', '.join(sizes)}"
        )


def share(
    read: Callable[[slice], Any], cut: ShardedAxis, device: int, devices: int, xp: Any
) -> Any:
    """One device's part of an array, of which `read` gives spans. `xp` is NumPy or jnp."""
    part = xp.concatenate([read(span) for span in cut.spans(device, devices)], axis=cut.axis)
    padding = [(0, 0)] * part.ndim
    padding[cut.axis] = 0, sum(cut.widths(devices)) - part.shape[cut.axis]
    return xp.pad(part, padding)


def from_host(
    read: Callable[[slice], np.ndarray], like: Any, cut: ShardedAxis, tp: TensorParallel
) -> jax.Array:
    """An array of which each process reads only what its own devices hold."""
    shape, width = list(like.shape), sum(cut.widths(tp.size))
    shape[cut.axis] = width * tp.size

    def own(index: Any) -> np.ndarray:
        return share(read, cut, (index[cut.axis].start or 0) // width, tp.size, np)

    return jax.make_array_from_callback(tuple(shape), tp.sharding(cut.axis % len(shape)), own)


def from_device(x: jax.Array, cut: ShardedAxis, tp: TensorParallel) -> jax.Array:
    """The same from an array in any sharding. For a moment, each device holds all of it."""
    return _own_share(resharded(x, tp.sharding()), cut=cut, tp=tp)


@functools.partial(jax.jit, static_argnames=("cut", "tp"))
def _own_share(x: jax.Array, *, cut: ShardedAxis, tp: TensorParallel) -> jax.Array:
    axis = cut.axis % x.ndim

    def of(device: int, whole: jax.Array) -> jax.Array:
        return share(
            lambda s: lax.slice_in_dim(whole, s.start, s.stop, axis=axis),
            cut,
            device,
            tp.size,
            jnp,
        )

    def own(whole: jax.Array) -> jax.Array:
        branches = [functools.partial(of, device) for device in range(tp.size)]
        return lax.switch(lax.axis_index(tp.spec(0)[0]), branches, whole)

    return tp.shard_map(own, None, axis)(x)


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
