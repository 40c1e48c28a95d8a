"""Checks of arguments. Host values are checked and copied; a `jax.Array`'s are never read."""

import contextlib
import dataclasses
import functools
import numbers
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Checked: TypeAlias = jax.Array | np.ndarray

FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
INT32_MAX = 2**31 - 1


def refuse(name: str, expected: str, got: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, got {reprlib.repr(got)}")


@contextlib.contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Start the message of any `ValueError` with where the fault lies."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _number(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python one. This may wait for the device."""
    concrete = getattr(value, "ndim", None) == 0 and not isinstance(value, jax.core.Tracer)
    return value.item() if concrete else value


def flag(name: str, value: Any) -> bool:
    if not isinstance(_number(value), bool):
        raise refuse(name, "True or False", value)
    return bool(value)


def length(name: str, value: Any, expected: str) -> int:
    if isinstance(value, bytes | Mapping | Set) or not isinstance(value, Sized):
        raise refuse(name, expected, value)
    if getattr(value, "ndim", None) == 0:
        raise refuse(name, expected, value)
    return len(value)


def integer(name: str, value: Any, *, low: int, high: int | None = None) -> int:
    """An integer from `low` to `high`, both included."""
    value = _number(value)
    is_integer = isinstance(value, int) and not isinstance(value, bool)
    if is_integer and low <= value and (high is None or value <= high):
        return value
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise refuse(name, f"an integer {bounds}", value)


def token_ids(name: str, ids: Any, vocab_size: int | None = None) -> tuple[int, ...]:
    ids = on_host(name, ids).tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, Iterable) or isinstance(ids, str | bytes | Mapping):
        raise refuse(name, "a list of token ids", ids)
    high = None if vocab_size is None else vocab_size - 1
    return tuple(integer(f"each of {name}", i, low=0, high=high) for i in ids)


def token_id_set(name: str, ids: Any, vocab_size: int | None = None) -> tuple[int, ...]:
    """Distinct token ids, in the order given."""
    return tuple(dict.fromkeys(token_ids(name, ids, vocab_size)))


def text(name: str, value: Any) -> str:
    """A string that is not empty, and that UTF-8 can encode."""
    if not isinstance(value, str) or not value:
        raise refuse(name, "a text that is not empty", value)
    return unicode(name, str(value))


def unicode(name: str, value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode: {error}") from None
    return value


def float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    """One of the dtypes that ops and models work in."""
    for candidate in map(np.dtype, FLOATS):
        try:
            if dtype is not None and candidate == dtype:
                return candidate
        except TypeError:
            break
    raise refuse(name, "float32, bfloat16 or float16", dtype)


def random_keys(name: str, key: Any) -> jax.Array:
    """Typed keys, from those of `jax.random.key` or of `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    if isinstance(key, Checked) and key.dtype == np.uint32 and key.shape[-1:] == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key.copy()))
    raise refuse(name, "a key from jax.random.key", key)


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """The values that a setting may take, and the dtype that holds it on the device."""

    description: str
    contains: Callable[[np.ndarray], np.ndarray]
    dtype: type[np.number] = np.float32

    def convert(self, name: str, value: Any) -> np.ndarray:
        """Convert a host value to the setting's dtype, and check its range after rounding."""
        given = on_host(name, value)
        if not self.admits(given.dtype):
            raise refuse(name, self.description, value)
        if self.dtype is np.int32:
            converted = np.clip(given, -INT32_MAX, INT32_MAX).astype(np.int32)
        else:
            with np.errstate(over="ignore"):
                converted = given.astype(self.dtype)
        inside = np.isfinite(converted) & self.contains(converted)
        if not inside.all():
            raise refuse(name, self.description, given[~inside][0].item())
        return converted

    def scalar(self, name: str, value: Any) -> float:
        """One number that is not traced, at its own precision."""
        value = _number(value)
        if not isinstance(value, numbers.Real):
            raise refuse(name, self.description, value)
        _check_scalar(self, name, value)  # type: ignore[arg-type]
        return float(value)

    def admits(self, dtype: np.dtype) -> bool:
        real = self.dtype is np.float32 and jnp.issubdtype(dtype, jnp.floating)
        return real or jnp.issubdtype(dtype, jnp.integer)


@functools.lru_cache(maxsize=1024, typed=True)
def _check_scalar(allowed: Range, name: str, value: Any) -> None:
    """Cached, since the GPU waits while a call's settings are checked, and most are alike."""
    allowed.convert(name, value)


FINITE = Range("a finite number", np.isfinite)
# XLA may read a subnormal number as 0.
POSITIVE = Range("a finite number above 0", lambda x: x >= np.finfo(np.float32).tiny)
NOT_NEGATIVE = Range("a finite number of at least 0", lambda x: x >= 0)
TOP_K = Range("an integer of at least -1", lambda x: x >= -1, np.int32)
TOP_P = Range("above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
MIN_P = Range("from 0 to 1", lambda x: (x >= 0) & (x <= 1))


class Arguments:
    """Checks the arrays of one call, whose axes of the same name must agree."""

    def __init__(self, **sizes: int) -> None:
        self.sizes = sizes

    def array(
        self, name: str, value: Any, axes: str, dtypes: Sequence[DTypeLike] = FLOATS
    ) -> Checked:
        array = jnp.asarray(value) if _on_device(value) else on_host(name, value)
        if isinstance(array, np.ndarray) and array.dtype == np.float64 and jnp.float32 in dtypes:
            array = array.astype(np.float32)
        if array.dtype not in dtypes:
            expected = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            raise ValueError(f"{name} must have dtype {expected}, got {array.dtype}")
        self.match(name, array.shape, axes)
        return array

    def indices(
        self, name: str, value: Any, axes: str, *, low: int, high: int = INT32_MAX
    ) -> Checked:
        """An int32 array. Host values must run from `low` to `high`, both included."""
        array = jnp.asarray(value) if _on_device(value) else on_host(name, value)
        if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
            raise ValueError(f"{name} must hold integers, got dtype {array.dtype}")
        self.match(name, array.shape, axes)
        if isinstance(array, np.ndarray) and (outside := (array < low) | (array > high)).any():
            raise refuse(f"each of {name}", f"from {low} to {high}", array[outside][0].item())
        return array.astype(np.int32)

    def bits(self, name: str, value: Any, axes: str) -> Checked:
        """Words of 32 bits, signed or not, as int32."""
        if hasattr(value, "dtype") and value.dtype.itemsize < 4:
            raise ValueError(f"{name} must hold integers of 32 bits, got dtype {value.dtype}")
        return self.indices(name, value, axes, low=-(2**31), high=2**32 - 1)

    def setting(self, name: str, value: Any, allowed: Range) -> Checked:
        """An array with one value for each row. A scalar is broadcast."""
        shape = (self.sizes["batch"],)
        array = jnp.asarray(value) if _on_device(value) else allowed.convert(name, value)
        if array.shape not in ((), shape):
            raise ValueError(
                f"{name} must be a scalar or have shape [batch={shape[0]}], got {list(array.shape)}"
            )
        if isinstance(array, np.ndarray):
            return np.full(shape, array)
        if not allowed.admits(array.dtype):
            raise ValueError(f"{name} must be {allowed.description}, got dtype {array.dtype}")
        return jnp.broadcast_to(array.astype(allowed.dtype), shape)

    def nonempty(self, name: str, *axes: str) -> None:
        for axis in axes:
            if not self.sizes[axis]:
                raise ValueError(f"{name} must have a {axis} axis of at least 1, got 0")

    def match(self, name: str, shape: tuple[int, ...], axes: str) -> None:
        names = axes.split()
        found = dict(zip(names, shape, strict=False))
        if len(shape) != len(names) or any(self.sizes.get(a, n) != n for a, n in found.items()):
            expected = ", ".join(f"{a}={self.sizes[a]}" if a in self.sizes else a for a in names)
            raise ValueError(f"{name} must have shape [{expected}], got {list(shape)}")
        self.sizes |= found


def _on_device(value: Any) -> bool:
    """Whether this is a `jax.Array`, or a list with one in it."""
    if isinstance(value, list | tuple):
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return isinstance(value, jax.Array)


def on_host(name: str, value: Any) -> np.ndarray:
    """A copy, since JAX may alias a NumPy buffer that its owner goes on to rewrite."""
    try:
        return np.array(value)
    except jax.errors.TracerArrayConversionError:
        raise ValueError(
            f"{name} is traced, but its values are needed on the host: make this call outside jit, "
            "scan and vmap, and pass its result in"
        ) from None
    except ValueError:
        raise refuse(name, "a rectangular array", value) from None
