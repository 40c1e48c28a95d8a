"""Running an op on arrays that are spread over a mesh of devices.

An array's type says how it is sharded on Explicit axes, and only that it has a mesh on Auto ones.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding

F = TypeVar("F", bound=Callable[..., Any])


def _mesh_of(arrays: Any) -> AbstractMesh:
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        return mesh
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((own for own in meshes if not own.empty), mesh)


def has_auto_axes(arrays: Any) -> bool:
    """Whether XLA may have sharded these in a way that only it knows."""
    mesh = _mesh_of(arrays)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def on_each_device(
    function: Callable[..., Any], per_row: tuple[Any, ...], shared: tuple[Any, ...] = ()
) -> Any:
    """`function(*per_row, *shared)`, with each device taking its own rows and all of the rest.

    The arrays of `per_row` and the results have a leading axis of independent rows.
    """
    mesh, function = _mesh_of((per_row, shared)), functools.partial(unchecked, function)
    if not mesh.explicit_axes:
        return function(*per_row, *shared)
    leading = (jax.typeof(x).sharding.spec[0] for x in jax.tree.leaves(per_row))
    rows = jax.P(next(filter(None, leading), None))
    specs = (rows,) * len(per_row) + (jax.P(),) * len(shared)
    with jax.sharding.use_abstract_mesh(mesh):
        arrays = map(jax.reshard, (*per_row, *shared), specs)
        axes = set(mesh.explicit_axes)
        return jax.shard_map(
            function, in_specs=specs, out_specs=rows, axis_names=axes, check_vma=False
        )(*arrays)


def whole_on_each_device(function: F) -> F:
    """For a function of arrays that have no independent rows. Its keywords are static."""

    @functools.wraps(function)
    def wrapped(*arrays: Any, **static: Any) -> Any:
        return on_each_device(functools.partial(function, **static), (), arrays)

    return cast(F, wrapped)


def moving_rows(function: F) -> F:
    """For a function whose rows may have to cross between devices, which is left to XLA.

    Its result is sharded as its first argument is. Its keywords are static.
    """

    @functools.wraps(function)
    def wrapped(*arrays: Any, **static: Any) -> Any:
        mesh, bound = _mesh_of(arrays), functools.partial(function, **static)
        if not mesh.explicit_axes:
            return bound(*arrays)
        shardings = jax.tree.map(
            lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), arrays[0]
        )
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(bound, axes=mesh.explicit_axes, out_sharding=shardings)(
                *arrays
            )

    return cast(F, wrapped)


def unchecked(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(*arrays)`, with `shard_map`'s `check_vma` turned off for that one call.

    Under that check, an array's type lists the mesh axes over which it varies. Pallas cannot update
    such an array in place, and every loop would have to declare its carries. An op never
    communicates, so its inputs can be taken as plain arrays, and its results as varying wherever an
    input does.
    """
    axes = frozenset().union(*map(_varying, jax.tree.leaves(arrays)))
    if not axes:
        return function(*arrays)

    def plain(x: jax.Array) -> jax.Array:
        # This cast is what sums a shared input's gradient over the devices.
        x = lax.pcast(x, tuple(axes - _varying(x)), to="varying")
        return _retype.bind(x, axes=frozenset(), before=axes)

    results = function(*jax.tree.map(plain, arrays))
    return jax.tree.map(lambda x: _retype.bind(x, axes=axes, before=_varying(x)), results)


def _varying(x: Any) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _retyped(aval: Any, *, axes: frozenset[str], before: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(varying=axes))


_retype = Primitive("jax_infer_retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda _, x, **__: [x])
batching.defvectorized(_retype)
ad.deflinear2(_retype, lambda x, _, axes, before: [_retype.bind(x, axes=before, before=axes)])
