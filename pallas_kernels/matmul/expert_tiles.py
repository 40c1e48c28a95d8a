"""What the grouped products share: a thread block that works through many tiles of the result.

One warpgroup copies each tile's factors into shared memory, a step at a time, and the others
multiply them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import (
    MULTIPROCESSORS,
    WARPGROUP,
    Ref,
    cond,
    launch,
    quotient_and_remainder,
    when,
)
from pallas_kernels.common.tensor_cores import full
from pallas_kernels.matmul.gates import GateActivation

SHARED_BYTES, MOST_STAGES = 224 * 1024, 8
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232  # with two multipliers


class GroupedSpec(NamedTuple):
    activation: GateActivation | None = None  # with one, the first half of the columns is a gate
    clears_unused: bool = True  # otherwise a tile without an expert is not written
    quantizes_input: bool = False  # for FP8 weights

    @property
    def parts(self) -> int:
        return 2 if self.activation else 1


class ExpertTile(NamedTuple):
    """A part of the result."""

    row: jax.Array
    column: jax.Array
    expert: jax.Array  # or -1
    done: jax.Array  # the steps of the thread block's earlier tiles


class Barriers(NamedTuple):
    """For each stage."""

    filled: Ref
    emptied: Ref

    @classmethod
    def types(cls, stages: int, *, copies: int, multipliers: int) -> Self:
        each = (plgpu.Barrier(num_arrivals=n, num_barriers=stages) for n in (copies, multipliers))
        return cls(*each)


class Tiling(NamedTuple):
    rows: int
    columns: int
    steps: int  # of a tile
    stages: int
    multipliers: int  # warpgroups
    blocks: int = MULTIPROCESSORS
    band: int = 1  # so many tiles of rows stay in the L2 cache while all the columns pass by


class Pipeline(NamedTuple):
    block: jax.Array
    tiling: Tiling
    spec: GroupedSpec
    experts_gmem: Ref
    out_gmem: Ref
    barriers: Barriers

    def wait(self, step: jax.Array) -> jax.Array:
        """Until the factors of a step, counted over all tiles, have come. Gives their stage."""
        plgpu.barrier_wait(self.barriers.filled.at[stage := self._stage(step)])
        return stage

    def release(self, step: jax.Array) -> None:
        plgpu.barrier_arrive(self.barriers.emptied.at[self._stage(step)])

    def run(
        self,
        copies: Callable[[ExpertTile, jax.Array, jax.Array], Iterable[tuple[Ref, Ref]]],
        product: Callable[[ExpertTile], jax.Array],
        write: Callable[[ExpertTile, jax.Array | None], None],
    ) -> None:
        """`copies` gives the sources and destinations for a tile, one of its steps and a stage.

        `write` gets what `product` gives, or None for zeros.
        """
        tiling, warpgroup = self.tiling, lax.axis_index(WARPGROUP)
        filled, emptied = self.barriers

        def copy(tile: ExpertTile) -> None:
            @pl.loop(0, self._steps(tile))
            def _(step: jax.Array) -> None:
                stage = self._stage(tile.done + step)
                is_reused = tile.done + step >= tiling.stages
                when(is_reused)(lambda: plgpu.barrier_wait(emptied.at[stage]))
                for from_gmem, to_smem in copies(tile, step, stage):
                    plgpu.copy_gmem_to_smem(from_gmem, to_smem, filled.at[stage])

        def multiply(tile: ExpertTile) -> None:
            clear = (
                functools.partial(write, tile, None) if self.spec.clears_unused else lambda: None
            )
            cond(tile.expert < 0, clear, lambda: write(tile, product(tile)))

        @when(warpgroup == tiling.multipliers)
        def _() -> None:
            if tiling.multipliers == 2:
                plgpu.set_max_registers(_FEW_REGISTERS, action="decrease")
            unread = pl.loop(0, jnp.minimum(self._for_each_tile(copy), tiling.stages))
            unread(lambda stage: plgpu.barrier_wait(emptied.at[stage]))

        @when(warpgroup < tiling.multipliers)
        def _() -> None:
            if tiling.multipliers == 2:
                plgpu.set_max_registers(_MANY_REGISTERS, action="increase")
            self._for_each_tile(multiply)
            plgpu.wait_smem_to_gmem(0)

    def write_rows(self, outs_smem: Ref, tile: ExpertTile, result: jax.Array | None) -> None:
        """A `write`, for multipliers that each have some of a tile's rows."""
        warpgroup, rows = lax.axis_index(WARPGROUP), self.tiling.rows // self.tiling.multipliers
        out_smem = outs_smem.at[warpgroup]
        result = full(out_smem.shape, 0.0) if result is None else result
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_smem[...] = result.astype(out_smem.dtype)
        plgpu.commit_smem()
        place = pl.ds(tile.row + warpgroup * rows, rows), pl.ds(tile.column, self.tiling.columns)
        plgpu.copy_smem_to_gmem(out_smem.at[pl.ds(0, rows)], self.out_gmem.at[place])

    def _for_each_tile(self, work: Callable[[ExpertTile], None]) -> jax.Array:
        """Returns the number of their steps."""
        rows, columns, *_, blocks, band = self.tiling
        across = self.out_gmem.shape[1] // columns

        def visit(number: jax.Array, done: jax.Array) -> jax.Array:
            rest, row = quotient_and_remainder(self.block + number * blocks, band)
            bands, column = quotient_and_remainder(rest, across)
            index = bands * band + row
            work(tile := ExpertTile(index * rows, column * columns, self.experts_gmem[index], done))
            return done + self._steps(tile)

        items = self.experts_gmem.shape[0] * across
        count = lax.div(items - self.block + blocks - 1, jnp.int32(blocks))
        return lax.fori_loop(jnp.int32(0), count, visit, jnp.int32(0))

    def _steps(self, tile: ExpertTile) -> jax.Array:
        return jnp.where(tile.expert < 0, jnp.int32(0), self.tiling.steps)

    def _stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(self.tiling.stages))


def launch_grouped(
    body: Callable[..., None],
    inputs: Sequence[jax.Array],
    experts: jax.Array,
    out_type: jax.ShapeDtypeStruct,
    *,
    tiling: Tiling,
    spec: GroupedSpec,
    copies: int,
    scratch: Any,
    name: str,
    interpret: bool,
) -> jax.Array:
    """`body` gets a `Pipeline`, and refs to each of `inputs` and to `scratch`."""
    items = len(experts) * out_type.shape[1] // tiling.columns
    tiling = tiling._replace(blocks=min(tiling.blocks, items))

    def block(index: Any, inputs_gmem: Any, experts_gmem: Ref, out_gmem: Ref, *smem: Any) -> None:
        body(Pipeline(index, tiling, spec, experts_gmem, out_gmem, smem[0]), *inputs_gmem, smem[1])

    barriers = Barriers.types(tiling.stages, copies=copies, multipliers=tiling.multipliers)
    result: jax.Array = launch(
        block,
        name=name,
        grid=(tiling.blocks,),
        warpgroups=tiling.multipliers + 1,
        out_type=out_type,
        scratch=[barriers, scratch],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(inputs, experts)
    return result
