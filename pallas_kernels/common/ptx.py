"""Inline PTX for what Pallas lacks: gather, scatter, atomics, prefix sums and the like.

These functions build Mosaic GPU's IR, and run under `plgpu.inline_mgpu`. `tile.py` and `heads.py`
wrap them, and say in jnp what each one does.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

Fragments: TypeAlias = Any  # an array as one thread's registers, each a short vector
Value: TypeAlias = Any
Runs: TypeAlias = Literal["aligned", "equal", "packed", "rows"] | None
Place: TypeAlias = tuple[Value, Value]  # whether to touch an entry, and its address

_WARP, _WARPS = 32, 4
_CONSTRAINTS = {1: "b", 16: "h", 32: "r", 64: "l"}


def load(
    ref: Value, index: Fragments, fill: Fragments, where: Fragments | None = None, *, runs: Runs
) -> Fragments:
    array, registers = _Array(ref), np.empty_like(fill.registers)
    for i, old in np.ndenumerate(fill.registers):
        if runs == "rows" and any(i[1:]):
            registers[i] = registers[i[0]].flat[0]
            continue
        indices = _entries(index.registers[i])
        wanted = [None] * len(indices) if where is None else _entries(where.registers[i])
        place, olds = array.place(indices[0]), _entries(old)
        if runs == "aligned" and len(indices) > 1 and array.length % len(indices) == 0:
            registers[i] = array.read_run(place, old)
            continue
        if runs in ("equal", "rows"):
            new = [array.read(_only(place, wanted[0]), olds[0])] * len(indices)
        elif runs == "packed":
            new = []
            for on, x in zip(wanted, olds, strict=True):
                new.append(array.read((on, place[1]), x))
                place = array.skip(place, on)
        else:
            each = zip(indices, wanted, olds, strict=True)
            new = [array.read(_only(array.place(at), on), x) for at, on, x in each]
        registers[i] = vector.from_elements(old.type, new)
    return _like(fill, registers)


def write(operation: str, ref: Value, index: Fragments, x: Fragments, where: Fragments) -> None:
    """`st.b` stores `x`. `red.add.f`, `red.add.s` and `red.or.b` merge it in, atomically."""
    array = _Array(ref)
    name, _, kind = operation.partition(".")
    text = f"@$0 {name}.{array.space}.{kind}{array.bits} [$1], $2;"
    mgpu.warpgroup_barrier()
    for i, on, value in zip(*map(_all_entries, (index, where, x)), strict=True):
        _assembly(text, [*_only(array.place(i), on), array.in_register(value)])
    mgpu.warpgroup_barrier()


def prefetch(ref: Value, index: Fragments) -> None:
    array = _Array(ref)
    for i in _all_entries(index):
        _assembly("@$0 prefetch.global.L2 [$1];", array.place(i))


def sync_cluster() -> None:
    """A barrier, after which a cluster's thread blocks see each other's stores to shared memory.

    Pallas's `ClusterBarrier` does not order those stores.
    """
    steps = (
        "fence.release.sync_restrict::shared::cta.cluster",
        "barrier.cluster.arrive.relaxed.aligned",
        "barrier.cluster.wait.aligned",
    )
    _assembly("".join(f"{step};" for step in steps), [])


def count_bits(x: Fragments) -> Fragments:
    return _like(x, np.frompyfunc(llvm.intr_ctpop, 1, 1)(x.registers))


def exclusive_sum(scratch: Value, x: Fragments) -> tuple[Fragments, Fragments]:
    """For each int32, the sum of those before it in the threads' order. And the sum of all."""
    *earlier, own = itertools.accumulate(_all_entries(x), arith.addi, initial=_int(0))

    in_warp = own
    for distance in (1, 2, 4, 8, 16):
        shift = f"shfl.sync.up.b32 x|p, $0, {distance}, 0, -1; @p add.s32 $0, $0, x;"
        (in_warp,) = _assembly("{.reg .b32 x; .reg .pred p; " + shift + "}", [], [in_warp])

    thread = mgpu.thread_idx()
    warp = arith.divui(thread, _int(_WARP))
    is_last = arith.cmpi(arith.CmpIPredicate.eq, arith.remui(thread, _int(_WARP)), _int(_WARP - 1))
    mgpu.warpgroup_barrier()
    place = _only(_Array(scratch).place(warp), is_last)
    _assembly("@$0 st.shared.b32 [$1], $2;", [*place, in_warp])
    mgpu.warpgroup_barrier()

    start, total = arith.subi(in_warp, own), _int(0)
    for other in range(_WARPS):
        part = memref.load(scratch, [mgpu.c(other, ir.IndexType.get())])
        is_before = arith.cmpi(arith.CmpIPredicate.ult, _int(other), warp)
        start = arith.addi(start, arith.select(is_before, part, _int(0)))
        total = arith.addi(total, part)
    mgpu.warpgroup_barrier()
    sums, registers = (arith.addi(start, entry) for entry in earlier), np.empty_like(x.registers)
    for i, old in np.ndenumerate(x.registers):
        registers[i] = vector.from_elements(old.type, [*itertools.islice(sums, *old.type.shape)])
    return _like(x, registers), mgpu.FragmentedArray.splat(total, (), is_signed=True)


def unzip(x: Fragments, layout: Any) -> tuple[Fragments, Fragments]:
    """The even and the odd entries of each register. `layout` has registers half as long."""

    def alternate(first: int) -> Fragments:
        def pick(register: Value) -> Value:
            return _vector(_entries(register)[first::2])

        return _like(x, np.frompyfunc(pick, 1, 1)(x.registers), layout)

    return alternate(0), alternate(1)


def interleave(a: Fragments, b: Fragments, layout: Any) -> Fragments:
    """The inverse of `unzip`."""

    def merge(*registers: Value) -> Value:
        return _vector([*itertools.chain(*zip(*map(_entries, registers), strict=True))])

    return _like(a, np.frompyfunc(merge, 2, 1)(a.registers, b.registers), layout)


def widen_fp4(words: Fragments) -> Fragments:
    """From 8 columns of 16 bits, to 8 columns of bfloat16 for each of their four nibbles in turn.

    A nibble's sign, and its other three bits, are moved to where bfloat16 has those. That gives its
    value times 2**-126. A register has two words, and the multiplication makes both shifts at once.
    """
    pairs = ir.VectorType.get([2], ir.BF16Type.get())

    def nibble(register: Value, index: int) -> Value:
        both = mgpu.utils.bitcast(register, _int(0).type)
        both, shift = arith.shrui(both, _int(8 * (index // 2))), 4 * (index % 2)
        own = arith.muli(arith.andi(both, _int(0x000F000F << shift)), _int(0x1040 >> shift))
        return mgpu.utils.bitcast(arith.andi(own, _int(0x81C081C0 - 2**32)), pairs)

    parts = [np.frompyfunc(lambda x, i=i: nibble(x, i), 1, 1)(words.registers) for i in range(4)]
    registers = np.concatenate(parts, axis=1)
    return mgpu.FragmentedArray(_registers=registers, _layout=words.layout, _is_signed=None)


def relabel(x: Fragments, layout: Any) -> Fragments:
    """`x` in another layout that has the same entries in the same order of registers."""
    return _like(x, x.registers.reshape(layout.registers_shape(x.shape)), layout)


class _Array:
    """A one-dimensional ref in global or shared memory."""

    def __init__(self, ref: Value) -> None:
        (self.length,) = ref.type.shape
        self.space = "shared" if mgpu.utils.is_smem_ref(ref.type) else "global"
        self.element = ref.type.element_type
        self.bits = mgpu.bitwidth(self.element)
        self.word = ir.IntegerType.get_signless(self.bits)
        self.tiny = self.bits < 16  # smaller than any register
        self.start = llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref))

    def place(self, index: Value) -> Place:
        inside = arith.cmpi(arith.CmpIPredicate.ult, index, _int(self.length))
        wide = self.start.type
        offset = arith.muli(arith.extui(wide, index), mgpu.c(self.bits // 8, wide))
        return inside, arith.addi(self.start, offset)

    def skip(self, place: Place, condition: Value) -> Place:
        """The next entry's place if `condition` holds."""
        step = mgpu.c(self.bits // 8, self.start.type)
        return place[0], arith.select(condition, arith.addi(place[1], step), place[1])

    def read(self, place: Place, fill: Value) -> Value:
        text = f"@$1 ld.{self.space}.b{self.bits} $0, [$2];"
        (loaded,) = _assembly(text, place, [self.in_register(fill)])
        return arith.bitcast(self.element, arith.trunci(self.word, loaded) if self.tiny else loaded)

    def in_register(self, x: Value) -> Value:
        word = arith.bitcast(self.word, x)
        return arith.extui(ir.IntegerType.get_signless(16), word) if self.tiny else word

    def read_run(self, place: Place, fill: Value) -> Value:
        """A vector load. It is marked as streaming (`cs`), so L2 evicts it before other data."""
        count = fill.type.shape[0] * self.bits // 32
        words = vector.bitcast(ir.VectorType.get([count], _int(0).type), fill)
        targets = ", ".join(f"${i}" for i in range(count))
        text = f"@${count} ld.{self.space}.cs.v{count}.b32 {{{targets}}}, [${count + 1}];"
        loaded = _assembly(text, place, _entries(words))
        return vector.bitcast(fill.type, vector.from_elements(words.type, loaded))


def _only(place: Place, wanted: Value | None) -> Place:
    return place if wanted is None else (arith.andi(place[0], wanted), place[1])


def _assembly(text: str, inputs: Sequence[Value], updated: Sequence[Value] = ()) -> list[Value]:
    """Run PTX whose operands are the `updated` integers, then the `inputs`. Returns `updated`."""
    constraints = [
        *(f"={_CONSTRAINTS[x.type.width]}" for x in updated),
        *(_CONSTRAINTS[x.type.width] for x in inputs),
        *map(str, range(len(updated))),
        "~{memory}",
    ]
    types = [x.type for x in updated]
    if len(types) == 1:
        returned = types[0]
    else:
        returned = llvm.StructType.get_literal(types) if types else ir.Type.parse("!llvm.void")
    operands = [*inputs, *updated]
    result = llvm.inline_asm(
        returned, operands, text, ",".join(constraints), has_side_effects=True, convergent=True
    )
    if len(types) == 1:
        return [result]
    return [llvm.extractvalue(kind, result, [i]) for i, kind in enumerate(types)]


def _int(value: int) -> Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _entries(register: Value) -> list[Value]:
    return [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def _all_entries(x: Fragments) -> list[Value]:
    return [entry for register in x.registers.flat for entry in _entries(register)]


def _vector(entries: list[Value]) -> Value:
    return vector.from_elements(ir.VectorType.get([len(entries)], entries[0].type), entries)


def _like(x: Fragments, registers: np.ndarray, layout: Any = None) -> Fragments:
    layout = layout or x.layout
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=x.is_signed)
