"""From an attention layer's projection to its queries, with its keys and values in the cache."""

import dataclasses
import functools
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, Float, Float32, Int

from jax_infer.ops.attention.kv_cache import PAGE_SIZE, KVCache
from jax_infer.ops.checks import NOT_NEGATIVE, Arguments, flag, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.rope.apply_rope import checked_lookup
from jax_infer.ops.rope.split_qkv_rmsnorm_rope import by_head, split_and_rotate
from pallas_kernels.rope import split_qkv_rmsnorm_rope as kernel
from pallas_kernels.rope.split_qkv_rmsnorm_rope import QkvInputs, QkvSpec

kernel_limit = kernel.limit


def split_qkv_into_cache(
    qkv: Float[ArrayLike, "tokens width"],
    positions: Int[ArrayLike, "tokens"],
    cos_sin_cache: Float32[ArrayLike, "max_positions rotary_dim"],
    cache: KVCache,
    slots: Int[ArrayLike, "tokens"],
    *,
    q_weight: Float[ArrayLike, "head_dim"] | None = None,
    k_weight: Float[ArrayLike, "head_dim"] | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "tokens heads head_dim"], KVCache]:
    """Split each row into q, k and v, rotate q and k, and write k and v to the token's slot.

    This is `apply_rope` and then `cache.write`, in one launch. The cache gives the size of a head
    and the number of KV heads, and the rest of a row is q. With its weight, each head of q or k is
    first normalised, as in `split_qkv_rmsnorm_rope`. `eps` and `interleaved` are static.

    >>> import jax.numpy as jnp
    >>> from jax_infer.ops import paged_attention, rope_cache
    >>> qkv = jnp.array([[1.0, 0.0, 0.0, 2.0, 5.0, 6.0]])
    >>> cache = KVCache.create(1, 1, 2, dtype=jnp.float32)
    >>> q, cache = split_qkv_into_cache(qkv, [0], rope_cache({"head_dim": 2}, 8), cache, [0])
    >>> paged_attention(q, cache, [[0]], [1])
    Array([[[5., 6.]]], dtype=float32)
    """
    if not isinstance(cache, KVCache):
        raise refuse("cache", "a KVCache", cache)
    pages, kv_heads, _, _, head_dim = cache._pages.shape
    check = Arguments(head_dim=head_dim)
    qkv = check.array("qkv", qkv, "tokens width", cache._dtypes)
    heads, rest = divmod(qkv.shape[1] - 2 * kv_heads * head_dim, head_dim)
    if heads < 1 or rest:
        raise ValueError(
            f"qkv must have width (heads + 2 * {kv_heads}) * {head_dim} for this cache, "
            f"got {qkv.shape[1]}"
        )
    positions, table = checked_lookup(check, positions, cos_sin_cache)
    slots = check.indices("slots", slots, "tokens", low=-1, high=pages * PAGE_SIZE - 1)
    weights = [
        None if weight is None else check.array(name, weight, "head_dim")
        for name, weight in (("q_weight", q_weight), ("k_weight", k_weight))
    ]
    eps, interleaved = NOT_NEGATIVE.scalar("eps", eps), flag("interleaved", interleaved)
    limit = kernel_limit(head_dim, table.shape[1])
    choice = choose("split_qkv_into_cache", implementation, limit=limit)
    spec = QkvSpec(heads, kv_heads, eps, interleaved)
    return _split_into_cache((qkv, positions, table, *weights), slots, cache, spec, choice)


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
def _split_into_cache(
    arrays: tuple[Any, ...], slots: jax.Array, cache: KVCache, spec: QkvSpec, choice: Choice
) -> tuple[jax.Array, KVCache]:
    def xla(inputs: QkvInputs, slots: jax.Array, pages: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, k, v = split_and_rotate(inputs, spec)
        return q, KVCache(pages).write(k, v, slots)._pages

    choice = choice if len(slots) else "xla"  # a grid cannot be empty
    if cache._scales is not None:  # the kernel does not quantise, so XLA writes what it gives
        in_xla = functools.partial(split_and_rotate, spec=spec)
        in_kernel = functools.partial(kernel.split, spec=spec)
        q, k, v = run(choice, in_xla, in_kernel, (), (by_head(spec, *arrays),))
        return q, cache.write(k, v, slots)
    fused = functools.partial(kernel.split_into_pages, spec=spec)
    q, pages = run(choice, xla, fused, (), (by_head(spec, *arrays), slots, cache._pages))
    return q, dataclasses.replace(cache, _pages=pages)
