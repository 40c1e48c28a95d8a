"""What the kernels share: the launch, and direct access to global memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.chip import Chip

# Pallas has no public type that covers a ref and its sliced views, nor one for layouts.
Ref: TypeAlias = Any
Layout: TypeAlias = Any

THREADS = 128  # CUDA threads in a warpgroup, which is what a thread block has by default
MULTIPROCESSORS = 132  # of an H100 or H200. A persistent kernel has a thread block for each.
CLUSTER, WARPGROUP = "cluster", "warpgroup"  # axes, for `lax.axis_index`


def launch(
    body: Callable[..., None],
    *,
    name: str,
    grid: tuple[int, ...],
    interpret: bool,
    out_type: Any = (),
    scratch: Sequence[Any] = (),
    approx_math: bool = False,
    infer_layouts: bool = True,
    detect_races: bool = True,
    barriers: bool = True,
    cluster: int = 1,
    warpgroups: int = 1,
    waits_itself: bool = False,
) -> Callable[..., Any]:
    """A function that runs `body(*grid_index, *inputs, *outputs, *scratch)` over the grid.

    Layout inference takes many seconds for a long kernel, so one that states all its layouts turns
    `infer_layouts` off. With `barriers`, Mosaic synchronises the threads around every store, which
    is needed if one thread reads what another has written. With a `cluster`, each grid index gets
    that many thread blocks, which can read each other's shared memory.

    From Hopper on, thread blocks start while the kernel before is still running, and wait for it
    to end before they run `body`. This is CUDA's programmatic dependent launch, which hides the
    time of a launch. A body that `waits_itself` has to call `griddepcontrol_wait` before it writes
    anything, or reads what an earlier kernel may have written.
    """
    semantics = plgpu.LoweringSemantics.Warpgroup if infer_layouts else plgpu.LoweringSemantics.Lane
    overlaps = Chip.current().overlaps_launches and not interpret

    def block(*refs: Ref) -> None:
        # The CUDA grid is flat, because its other two axes stop at 65,535.
        rest, index = lax.axis_index("block"), []
        for size in reversed(grid[1:]):
            index.append(lax.rem(rest, jnp.int32(size)))
            rest = lax.div(rest, jnp.int32(size))
        with jax.enable_x64(False):  # or sums of int32 would widen
            if overlaps and not waits_itself:
                plgpu.griddepcontrol_launch_dependents()
                plgpu.griddepcontrol_wait()
            body(rest, *reversed(index), *refs)

    kernel = plgpu.kernel(
        block,
        out_type=out_type,
        scratch_types=tuple(scratch),
        grid=(math.prod(grid),),
        grid_names=("block",),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name=WARPGROUP if warpgroups > 1 else None,
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=(CLUSTER,) if cluster > 1 else (),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=approx_math,
            lowering_semantics=semantics,
            unsafe_no_auto_barriers=not barriers,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=detect_races) if interpret else None,
    )
    # Without an optimization barrier, XLA passes a slice as a pointer into the sliced array, and
    # Mosaic refuses a pointer that is not aligned to 256 bytes.
    return lambda *inputs: jax.tree.map(
        lax.optimization_barrier, kernel(*lax.optimization_barrier(inputs))
    )


def overwriting(
    kernel: Callable[[Any], Any], arrays: Any, result_like: Any = None
) -> tuple[Any, Any]:
    """Run `kernel` on refs to a pytree of arrays. Returns those, changed, and the kernel's result.

    The optimization barriers give each array a buffer of its own. Without them, XLA may pass a
    pointer into the array that it was sliced from, or into the one that the result will be part
    of. The kernel would then overwrite the former, or read the wrong values from the latter.
    """

    def run(refs: tuple[Any, Any]) -> None:
        result = kernel(refs[0])
        for ref, value in zip(*map(jax.tree.leaves, (refs[1], result)), strict=True):
            ref[...] = value

    arrays = jax.tree.map(lambda x: x.astype(x.dtype), arrays)  # without weak types
    arrays, result = pl.run_state(run)((lax.optimization_barrier(arrays), result_like))
    return lax.optimization_barrier(arrays), result


def synchronise(interpret: bool) -> None:
    """Wait for a warpgroup's threads, in a kernel without automatic `barriers`."""
    if not interpret:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype, depth: int = 64) -> Ref:
    """Shared memory for the tensor cores, whose products then sum a multiple of `depth` terms."""
    line = jnp.dtype(dtype).itemsize * depth  # in bytes
    transforms = plgpu.TilingTransform((8, depth)), plgpu.SwizzleTransform(line)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def load(ref: Ref, layout: Layout) -> jax.Array:
    """Read `ref` into registers, without staging it in shared memory."""
    return plgpu.load(ref, layout=layout, optimized=False)


def store(ref: Ref, value: jax.Array) -> None:
    """Write `value`, even where that fills only part of a cache line or has bank conflicts."""
    if hasattr(plgpu, "store"):  # from JAX 0.12, plain assignment refuses such writes
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def row_layout(tile: int, row_length: int, dtype: jnp.dtype) -> Layout:
    """A layout for `tile` entries of a row, with the widest loads that every row's start allows."""
    width = math.gcd(row_length, tile // THREADS, 16 // dtype.itemsize)
    return plgpu.Layout.WG_STRIDED((tile,), vec_size=width)


def at_row(arrays_gmem: Any, row: jax.Array) -> Any:
    """One row of a pytree of refs: the values of its scalars, and refs to the rest."""
    return jax.tree.map(lambda ref: ref.at[row] if ref.shape[1:] else ref[row], arrays_gmem)


def ceil_div(x: jax.Array, y: int) -> jax.Array:
    return lax.div(x + (y - 1), jnp.int32(y))


def cond(
    condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`lax.cond` without its cast of a bool, for which Mosaic runs `ptxas` every time."""
    index = lax.select(condition, jnp.int32(1), jnp.int32(0))
    return lax.switch(index, (if_false, if_true), *operands)


def when(condition: Any) -> Callable[[Callable[[], Any]], None]:
    """`pl.when`, in the same way."""
    return lambda work: cond(condition, work, lambda: None)


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), if_true, if_false)


def pad_rows(x: jax.Array, length: int, fill: float = 0) -> jax.Array:
    """Lengthen rows that are too short for one tile."""
    return jnp.pad(x, ((0, 0), (0, max(length - x.shape[1], 0))), constant_values=fill)


def quotient_and_remainder(x: jax.Array, y: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for an `x` that is not negative, in fewer instructions."""
    return lax.div(x, jnp.int32(y)), lax.rem(x, jnp.int32(y))
