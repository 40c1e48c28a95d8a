"""RoPE for q and k in one launch. A block takes one token and looks up its row of the cache."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Layout, Ref, launch, load, store

HEAD_DIMS = (64, 128)
LANES_PER_HEAD = 8
HEADS_PER_WARP = 4
WARPS = 4
TILES = (WARPS * HEADS_PER_WARP, HEADS_PER_WARP, 1)  # heads rotated at a time


def limit(head_dim: int, rotary_dim: int, interleaved: bool) -> str | None:
    if head_dim not in HEAD_DIMS:
        return f"it takes head sizes {HEAD_DIMS}, not {head_dim}"
    if rotary_dim != head_dim:
        return f"it rotates whole heads, not {rotary_dim} of {head_dim} entries"
    if interleaved:
        return "it does not take interleaved pairs"
    return None


def _tile_layout(heads: int, half: int) -> Layout:
    """A layout for `[heads, half]`. With under 16 heads, spare threads repeat the others' work."""
    across_warps, within_warp = heads == TILES[0], heads > 1
    # The tiled shape ends in (warps, 1, heads of a warp, lanes, vector).
    tiles = ((heads, half), (HEADS_PER_WARP, half)) if across_warps else ((heads, half),)
    return plgpu.Layout.TILED(
        plgpu.Tiling((*tiles, (half // LANES_PER_HEAD,))),
        warp_dims=(-5 if across_warps else plgpu.Replicated(WARPS),),
        lane_dims=(-3 if within_warp else plgpu.Replicated(HEADS_PER_WARP), -2),
        vector_dim=-1,
    )


def _rotate(
    x_gmem: Ref, cos_sin_gmem: Ref, position: jax.Array
) -> list[tuple[tuple[slice, slice], jax.Array]]:
    """One token's rotated heads, as tiles and where each belongs."""
    heads, head_dim = x_gmem.shape
    half, positions = head_dim // 2, cos_sin_gmem.shape[0]
    tile = next(size for size in TILES if size <= heads)
    layout = _tile_layout(tile, half)
    low, high = slice(0, half), slice(half, head_dim)

    def look_up(part: slice) -> jax.Array:
        row = load(cos_sin_gmem.at[jnp.clip(position, 0, positions - 1), part], layout.reduce(0))
        rows = plgpu.layout_cast(lax.broadcast_in_dim(row, (tile, half), (1,)), layout)
        return rows * jnp.where(position < positions, 1.0, jnp.nan)

    cos, sin = look_up(low), look_up(high)
    padding = jnp.full((tile, half), position) < 0
    tiles = []
    for start in range(0, heads, tile):
        # The last tile overlaps the one before it, rather than run past the heads.
        rows = slice(min(start, heads - tile), min(start + tile, heads))
        a, b = (load(x_gmem.at[rows, part], layout).astype(jnp.float32) for part in (low, high))
        tiles.append(((rows, low), jnp.where(padding, a, a * cos - b * sin)))
        tiles.append(((rows, high), jnp.where(padding, b, b * cos + a * sin)))
    return tiles


def _body(
    token: jax.Array,
    q_gmem: Ref,
    k_gmem: Ref,
    positions_gmem: Ref,
    cos_sin_gmem: Ref,
    q_out_gmem: Ref,
    k_out_gmem: Ref,
) -> None:
    position = positions_gmem[token]
    # Every store is fenced by barriers, so all the loads go first.
    rotated = [_rotate(x_gmem.at[token], cos_sin_gmem, position) for x_gmem in (q_gmem, k_gmem)]
    for out_gmem, tiles in zip((q_out_gmem, k_out_gmem), rotated, strict=True):
        for place, value in tiles:
            store(out_gmem.at[token, *place], value.astype(out_gmem.dtype))


def apply_rope(
    q: jax.Array, k: jax.Array, positions: jax.Array, cos_sin_cache: jax.Array, *, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    out_type = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k))
    kernel = launch(
        _body,
        name="apply_rope",
        grid=(len(q),),
        out_type=out_type,
        infer_layouts=False,
        interpret=interpret,
    )
    return kernel(q, k, positions, cos_sin_cache)
