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
from jax_infer.parallel.tensor_parallel import Cut, Split


def cuts_of(model: nnx.Module, split: Split) -> dict[str, Cut]:
    """For each parameter that this library's layers divide, by its dotted path in the state."""
    if split.mesh is None:
        return {}
    cuts: dict[int, Cut] = {}  # by identity, since a parameter may have several paths
    for path, layer in layers_in(model).items():
        for name, own in layer._cuts().items():
            if (part := getattr(layer, name)) is not None:
                cuts |= _cuts_within(part, own, ".".join([*map(str, path), name]))
    variables = ((".".join(map(str, path)), id(node)) for path, node in nnx.iter_graph(model))
    return {name: cuts[key] for name, key in variables if key in cuts}


def _cuts_within(part: Any, cuts: Cut | dict[str, Cut], name: str) -> dict[int, Cut]:
    if isinstance(cuts, Cut):
        return {id(part): cuts}
    found = {id(getattr(part, key, None)): cut for key, cut in cuts.items()}
    variables = {id(node) for _, node in nnx.iter_graph(part) if isinstance(node, nnx.Variable)}
    if variables - found.keys() and any(cut.rearranges for cut in cuts.values()):
        raise ValueError(
            f"a mesh cannot divide {name}, which is a {type(part).__name__} with parameters of its "
            "own: merge them into its weights first"
        )
    return {key: cut for key, cut in found.items() if key in variables}


def check_divides(model: nnx.Module, split: Split) -> None:
    layers = layers_in(model).values()
    units = list(dict.fromkeys(u._replace(width=1) for layer in layers for u in layer._units()))
    if uneven := [f"{u.number} {u.name}" for u in units if not u.suit(split.size)]:
        most = min(u.number for u in units if u.if_uneven == "refuse")
        sizes = [str(n) for n in range(1, most + 1) if all(u.suit(n) for u in units)]
        raise ValueError(
            f"a mesh of {split.size} devices does not divide this model's "
            f"{' or its '.join(uneven)}: the sizes that would are {', '.join(sizes)}"
        )


def share(read: Callable[[slice], Any], cut: Cut, device: int, devices: int, xp: Any) -> Any:
    """One device's part of an array, of which `read` gives spans. `xp` is NumPy or jnp."""
    part = xp.concatenate([read(span) for span in cut.spans(device, devices)], axis=cut.axis)
    padding = [(0, 0)] * part.ndim
    padding[cut.axis] = 0, sum(cut.widths(devices)) - part.shape[cut.axis]
    return xp.pad(part, padding)


def from_host(read: Callable[[slice], np.ndarray], like: Any, cut: Cut, split: Split) -> jax.Array:
    """An array of which each process reads only what its own devices hold."""
    shape, width = list(like.shape), sum(cut.widths(split.size))
    shape[cut.axis] = width * split.size

    def own(index: Any) -> np.ndarray:
        return share(read, cut, (index[cut.axis].start or 0) // width, split.size, np)

    return jax.make_array_from_callback(tuple(shape), split.sharding(cut.axis % len(shape)), own)


def from_device(x: jax.Array, cut: Cut, split: Split) -> jax.Array:
    """The same from an array in any sharding. For a moment, each device holds all of it."""
    return _own_share(resharded(x, split.sharding()), cut=cut, split=split)


@functools.partial(jax.jit, static_argnames=("cut", "split"))
def _own_share(x: jax.Array, *, cut: Cut, split: Split) -> jax.Array:
    axis = cut.axis % x.ndim

    def of(device: int, whole: jax.Array) -> jax.Array:
        return share(
            lambda s: lax.slice_in_dim(whole, s.start, s.stop, axis=axis),
            cut,
            device,
            split.size,
            jnp,
        )

    def own(whole: jax.Array) -> jax.Array:
        branches = [functools.partial(of, device) for device in range(split.size)]
        return lax.switch(lax.axis_index(split.spec(0)[0]), branches, whole)

    return split.each(own, None, axis)(x)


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
