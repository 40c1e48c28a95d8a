"""Turning `shard_map`'s `check_vma` off for the length of one op.

Under that check, an array's type lists the mesh axes over which it varies. Pallas cannot update
such an array in place, and every loop would have to declare its carries. An op never communicates,
so its inputs can be taken as plain arrays, and its results as varying wherever an input does.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def unchecked(function: Callable[..., Any], *arrays: Any) -> Any:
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
