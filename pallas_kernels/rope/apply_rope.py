"""RoPE for q and k in one launch. Each thread block takes one token and its row of the cache."""

import jax

from pallas_kernels.common.launch import Ref, launch
from pallas_kernels.rope.heads import Rotation, write


def apply_rope(
    q: jax.Array,
    k: jax.Array,
    positions: jax.Array,
    cos_sin_cache: jax.Array,
    *,
    interleaved: bool,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    def body(
        token: jax.Array, inputs_gmem: Ref, positions_gmem: Ref, cos_sin_gmem: Ref, *outs_gmem: Ref
    ) -> None:
        position = positions_gmem[token]
        rotation = Rotation(
            cos_sin_gmem, position, q.shape[2], interleaved=interleaved, interpret=interpret
        )
        results = [
            [rotation.rotate(tile) for tile in rotation.read(x.at[token], 0, x.shape[1])]
            for x in inputs_gmem
        ]
        for tiles, out_gmem in zip(results, outs_gmem, strict=True):
            write(tiles, out_gmem.at[token])

    kernel = launch(
        body,
        name="apply_rope",
        grid=(len(q),),
        out_type=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k)),
        infer_layouts=False,
        barriers=False,
        interpret=interpret,
    )
    return kernel((q, k), positions, cos_sin_cache)
