"""RoPE for q and k in one launch. Each thread block takes one token and its row of the cache."""

import functools

import jax

from pallas_kernels.common.launch import Ref, launch, overwriting, synchronise
from pallas_kernels.rope.heads import Rotation, write


def apply_rope(
    q: jax.Array,
    k: jax.Array,
    positions: jax.Array,
    cos_sin_cache: jax.Array,
    *,
    interleaved: bool,
    in_place: bool,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    def body(token: jax.Array, lookup_gmem: Ref, inputs_gmem: Ref, outs_gmem: Ref) -> None:
        positions_gmem, cos_sin_gmem = lookup_gmem
        position = positions_gmem[token]
        rotation = Rotation(
            cos_sin_gmem, position, q.shape[2], interleaved=interleaved, interpret=interpret
        )
        results = [
            [rotation.rotate(tile) for tile in rotation.read(x.at[token], 0, x.shape[1])]
            for x in inputs_gmem
        ]
        if in_place:  # several threads may hold the same entry, and all have to read it first
            synchronise(interpret)
        for tiles, out_gmem in zip(results, outs_gmem, strict=True):
            write(tiles, out_gmem.at[token])

    kernel = functools.partial(
        launch,
        name="apply_rope",
        grid=(len(q),),
        infer_layouts=False,
        barriers=False,
        interpret=interpret,
    )

    def overwrite(both_gmem: Ref) -> None:
        own = functools.partial(body, inputs_gmem=both_gmem, outs_gmem=both_gmem)
        kernel(own)((positions, cos_sin_cache))

    if in_place:
        return overwriting(overwrite, (q, k))[0]
    types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k))
    return kernel(body, out_type=[types])((positions, cos_sin_cache), (q, k))[0]
