"""A projection's split, the norm of each q and k head, and RoPE. A block takes one token."""

import jax
from jax import lax

from pallas_kernels.heads import LANES_PER_HEAD, Heads, Rotation, write
from pallas_kernels.heads import limit as rotation_limit
from pallas_kernels.launch import Ref, launch


def limit(head_dim: int, rotary_dim: int) -> str | None:
    if head_dim % LANES_PER_HEAD or rotary_dim % (2 * LANES_PER_HEAD):
        return (
            f"it takes head sizes that divide by {LANES_PER_HEAD} and rotary widths that divide by "
            f"{2 * LANES_PER_HEAD}, not {head_dim} and {rotary_dim}"
        )
    return rotation_limit(head_dim, rotary_dim)


def _normalise(tile: Heads, weight_gmem: Ref, eps: float) -> Heads:
    """Each head lies within one warp, so its sum needs no barrier."""
    first, *others = ((x * x).sum(axis=1) for x in tile.parts.values())
    scale = lax.rsqrt(sum(others, first) * (1 / weight_gmem.shape[0]) + eps)
    parts = {
        span: x * span.repeat(scale, axis=0) * span.for_each_head(weight_gmem)
        for span, x in tile.parts.items()
    }
    return tile._replace(parts=parts)


def split_qkv_rmsnorm_rope(
    qkv: jax.Array,
    positions: jax.Array,
    cos_sin_cache: jax.Array,
    q_weight: jax.Array,
    k_weight: jax.Array,
    *,
    heads: int,
    kv_heads: int,
    eps: float,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    tokens, head_dim = len(qkv), len(q_weight)

    def body(
        token: jax.Array,
        qkv_gmem: Ref,
        positions_gmem: Ref,
        cos_sin_gmem: Ref,
        q_weight_gmem: Ref,
        k_weight_gmem: Ref,
        *outs_gmem: Ref,
    ) -> None:
        position, heads_gmem = positions_gmem[token], qkv_gmem.at[token]
        rotation = Rotation(
            cos_sin_gmem, position, head_dim, interleaved=False, interpret=interpret
        )
        q = rotation.read(heads_gmem, 0, heads)
        k = rotation.read(heads_gmem, heads, kv_heads)
        v = rotation.read(heads_gmem, heads + kv_heads, kv_heads)
        q = [rotation.rotate(_normalise(tile, q_weight_gmem, eps)) for tile in q]
        k = [rotation.rotate(_normalise(tile, k_weight_gmem, eps)) for tile in k]
        for tiles, out_gmem in zip((q, k, v), outs_gmem, strict=True):
            write(tiles, out_gmem.at[token])

    kernel = launch(
        body,
        name="split_qkv_rmsnorm_rope",
        grid=(tokens,),
        out_type=tuple(
            jax.ShapeDtypeStruct((tokens, n, head_dim), qkv.dtype)
            for n in (heads, kv_heads, kv_heads)
        ),
        infer_layouts=False,
        interpret=interpret,
    )
    return kernel(qkv.reshape(tokens, -1, head_dim), positions, cos_sin_cache, q_weight, k_weight)
