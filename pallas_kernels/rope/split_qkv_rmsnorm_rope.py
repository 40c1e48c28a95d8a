"""The QKV split, RMSNorm of each q and k head, RoPE and the write to the KV cache, fused.

A thread block takes one token. The norm and the write are optional.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import lax

from pallas_kernels.attention.pages import PAGE
from pallas_kernels.common.launch import Ref, launch, overwriting, quotient_and_remainder, when
from pallas_kernels.rope.heads import LANES_PER_HEAD, Heads, Rotation, write
from pallas_kernels.rope.heads import limit as rotation_limit


class QkvInputs(NamedTuple):
    qkv: jax.Array  # [tokens, heads + 2 * kv_heads, head_dim]
    positions: jax.Array
    cos_sin_cache: jax.Array
    q_weight: jax.Array | None  # None for no norm
    k_weight: jax.Array | None


class QkvSpec(NamedTuple):
    heads: int
    kv_heads: int
    eps: float
    interleaved: bool = False

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.heads, self.kv_heads, self.kv_heads


def limit(head_dim: int, rotary_dim: int) -> str | None:
    lanes = min(LANES_PER_HEAD.values())
    if head_dim % lanes or rotary_dim % (2 * lanes):
        return (
            f"it takes head sizes that divide by {lanes} and rotary widths that divide by "
            f"{2 * lanes}, not {head_dim} and {rotary_dim}"
        )
    return rotation_limit(head_dim, rotary_dim)


def _normalise(tile: Heads, weight_gmem: Ref | None, eps: float) -> Heads:
    """Each head lies within one warp, so its sum needs no barrier."""
    if weight_gmem is None:
        return tile
    first, *others = ((x * x).sum(axis=1) for x in tile.parts.values())
    scale = lax.rsqrt(sum(others, first) * (1 / weight_gmem.shape[0]) + eps)
    parts = {
        span: x * span.repeat(scale, axis=0) * span.for_each_head(weight_gmem)
        for span, x in tile.parts.items()
    }
    return tile._replace(parts=parts)


def _split(token: jax.Array, gmem: Ref, spec: QkvSpec, interpret: bool) -> list[list[Heads]]:
    """One token's q, k and v."""
    (heads, kv_heads, eps, interleaved), heads_gmem = spec, gmem.qkv.at[token]
    position, head_dim = gmem.positions[token], gmem.qkv.shape[2]
    rotation = Rotation(
        gmem.cos_sin_cache, position, head_dim, interleaved=interleaved, interpret=interpret
    )
    q = rotation.read(heads_gmem, 0, heads)
    k = rotation.read(heads_gmem, heads, kv_heads)
    v = rotation.read(heads_gmem, heads + kv_heads, kv_heads)
    q = [rotation.rotate(_normalise(tile, gmem.q_weight, eps)) for tile in q]
    k = [rotation.rotate(_normalise(tile, gmem.k_weight, eps)) for tile in k]
    return [q, k, v]


def _kernel(
    body: Callable[..., None], name: str, qkv: jax.Array, counts: Sequence[int], interpret: bool
) -> Callable[..., tuple[jax.Array, ...]]:
    tokens, _, head_dim = qkv.shape
    return launch(
        body,
        name=name,
        grid=(tokens,),
        out_type=tuple(jax.ShapeDtypeStruct((tokens, n, head_dim), qkv.dtype) for n in counts),
        infer_layouts=False,
        barriers=False,
        interpret=interpret,
    )


def split(inputs: QkvInputs, *, spec: QkvSpec, interpret: bool) -> tuple[jax.Array, ...]:
    def body(token: jax.Array, inputs_gmem: Ref, *outs_gmem: Ref) -> None:
        parts = _split(token, inputs_gmem, spec, interpret)
        for tiles, out_gmem in zip(parts, outs_gmem, strict=True):
            write(tiles, out_gmem.at[token])

    return _kernel(body, "split_qkv_rmsnorm_rope", inputs.qkv, spec.counts, interpret)(inputs)


def split_into_pages(
    inputs: QkvInputs, slots: jax.Array, pages: jax.Array, *, spec: QkvSpec, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns q, and writes k and v to each token's KV cache slot, if that is in range."""

    def body(
        pages_gmem: Ref, token: jax.Array, inputs_gmem: Ref, slots_gmem: Ref, q_gmem: Ref
    ) -> None:
        slot, (q, *kv) = slots_gmem[token], _split(token, inputs_gmem, spec, interpret)
        write(q, q_gmem.at[token])

        @when((slot >= 0) & (slot < len(pages) * PAGE))
        def _() -> None:
            page, offset = quotient_and_remainder(slot, PAGE)
            for part, tiles in enumerate(kv):
                write(tiles, pages_gmem.at[page, :, part, offset])

    def overwrite(pages_gmem: Ref) -> jax.Array:
        bound = functools.partial(body, pages_gmem)
        kernel = _kernel(bound, "split_qkv_into_cache", inputs.qkv, [spec.heads], interpret)
        return kernel(inputs, slots)[0]

    pages_after, q = overwriting(overwrite, pages, inputs.qkv[:, : spec.heads])
    return q, pages_after
