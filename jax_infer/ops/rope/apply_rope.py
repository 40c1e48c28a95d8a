"""Rotary position embedding, looked up from a cache by position."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Float32, Int

from jax_infer.ops.checks import Arguments, Checked, flag
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels.rope import apply_rope as kernel
from pallas_kernels.rope.heads import limit as kernel_limit


def apply_rope(
    q: Float[ArrayLike, "tokens heads head_dim"],
    k: Float[ArrayLike, "tokens kv_heads head_dim"],
    positions: Int[ArrayLike, "tokens"],
    cos_sin_cache: Float32[ArrayLike, "max_positions rotary_dim"],
    *,
    interleaved: bool = False,
    in_place: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "tokens heads head_dim"], Float[Array, "tokens kv_heads head_dim"]]:
    """Rotate the first `rotary_dim` entries of each head: `(a cos - b sin, b cos + a sin)`.

    Entry `i` is paired with `i + rotary_dim / 2`, or if `interleaved`, `2i` with `2i + 1`.
    Position -1 leaves its token as it is. In a `jax.Array`, one past the cache gives NaN.

    Set `in_place` inside a `jit` that is donated `q` and `k` and returns them rotated, which saves
    a copy. If they are still needed afterwards, it costs one instead. The result is the same.

    >>> from jax_infer.ops import rope_cache
    >>> x = jnp.array([[[1.0, 0.0]]])
    >>> q, k = apply_rope(x, x, [1], rope_cache({"head_dim": 2}, 8))
    >>> q
    Array([[[0.5403023 , 0.84147096]]], dtype=float32)
    """
    check = Arguments()
    q = check.array("q", q, "tokens heads head_dim")
    k = check.array("k", k, "tokens kv_heads head_dim")
    check.nonempty("q", "heads")
    check.nonempty("k", "kv_heads")
    positions, cache = checked_lookup(check, positions, cos_sin_cache)
    static = {
        "interleaved": flag("interleaved", interleaved),
        "in_place": flag("in_place", in_place),
    }
    choice = choose("apply_rope", implementation, limit=kernel_limit(q.shape[2], cache.shape[1]))
    return _apply_rope(q, k, positions, cache, **static, choice=choice)


def checked_lookup(
    check: Arguments, positions: ArrayLike, cos_sin_cache: ArrayLike
) -> tuple[Checked, Checked]:
    """The positions and their cache, for the `tokens` and the `head_dim` that `check` has seen."""
    cache = check.array("cos_sin_cache", cos_sin_cache, "max_positions rotary_dim", [jnp.float32])
    check.nonempty("cos_sin_cache", "max_positions", "rotary_dim")
    head_dim, rotary_dim = check.sizes["head_dim"], cache.shape[1]
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise ValueError(
            f"cos_sin_cache must have an even width of at most head_dim={head_dim}, "
            f"got {rotary_dim}"
        )
    return check.indices("positions", positions, "tokens", low=-1, high=len(cache) - 1), cache


@functools.partial(jax.jit, static_argnames=("interleaved", "in_place", "choice"))
def _apply_rope(
    q: jax.Array,
    k: jax.Array,
    positions: jax.Array,
    cache: jax.Array,
    *,
    interleaved: bool,
    in_place: bool,
    choice: Choice,
) -> tuple[jax.Array, jax.Array]:
    xla = functools.partial(rotate, interleaved=interleaved)
    fused = functools.partial(kernel.apply_rope, interleaved=interleaved, in_place=in_place)
    return run(choice, xla, fused, (q, k, positions), (cache,))


def rotate(
    q: jax.Array, k: jax.Array, positions: jax.Array, cache: jax.Array, *, interleaved: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The op in jnp."""
    width = cache.shape[1]
    rows = cache.at[jnp.maximum(positions, 0), None].get(mode="fill", fill_value=jnp.nan)
    cos, sin = jnp.split(rows, 2, axis=-1)

    def turn(x: jax.Array) -> jax.Array:
        part = x[..., :width].astype(jnp.float32)
        a, b = (part[..., ::2], part[..., 1::2]) if interleaved else jnp.split(part, 2, axis=-1)
        pairs = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1 if interleaved else -2)
        part = jnp.where(positions[:, None, None] < 0, part, pairs.reshape(part.shape))
        return jnp.concatenate([part.astype(x.dtype), x[..., width:]], axis=-1)

    return turn(q), turn(k)
