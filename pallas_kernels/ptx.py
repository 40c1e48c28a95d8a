"""What Pallas lacks: an address of its own for each entry of an array, and a prefix sum.

These functions build Mosaic GPU's IR, and run under `plgpu.inline_mgpu`. `tile.py` wraps them, and
says in jnp what each one does.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

Fragments: TypeAlias = Any  # an array as one thread's registers, each a short vector
Value: TypeAlias = Any
Place: TypeAlias = tuple[Value, Value]  # whether to touch an entry, and its address

_WARP, _WARPS = 32, 4
_CONSTRAINTS = {1: "b", 16: "h", 32: "r", 64: "l"}


def load(
    ref: Value, index: Fragments, fill: Fragments, where: Fragments | None = None, *, step: Any
) -> Fragments:
    array, results = _Array(ref), []
    wanted = [None] * fill.registers.size if where is None else _entries(where)
    for indices, fills, on in zip(_entries(index), _entries(fill), wanted, strict=True):
        width, first = len(indices), array.place(indices[0])
        is_run = step == 1 and array.length % width == 0  # so it is aligned, and in or out whole
        if step == 0:
            results.append(array.read(*_only(first, on and on[0]), fills[:1]) * width)
        elif is_run and on is None:
            results.append(array.read(*first, fills))
        else:
            places = [array.after(first, i) if is_run else array.place(x) for i, x in enumerate(indices)]
            each = zip(places, on or [None] * width, fills, strict=True)
            results.append([array.read(*_only(at, x), [old])[0] for at, x, old in each])
    return _fragments(results, like=fill)


def write(operation: str, ref: Value, index: Fragments, x: Fragments, where: Fragments) -> None:
    """`st.b` stores `x`, and `red.add.f` adds it atomically."""
    array = _Array(ref)
    name, _, kind = operation.partition(".")
    text = f"@$0 {name}.{array.space}.{kind}{array.bits} [$1], $2;"
    mgpu.warpgroup_barrier()
    for register in zip(*map(_entries, (index, where, x)), strict=True):
        for i, on, value in zip(*register, strict=True):
            _assembly(text, [*_only(array.place(i), on), arith.bitcast(array.word, value)])
    mgpu.warpgroup_barrier()


def fetch_or(ref: Value, index: Fragments, bits: Fragments, where: Fragments) -> Fragments:
    """Set bits atomically. Gives the words as they were, and `bits` where nothing was done."""
    array = _Array(ref)
    text = f"@$1 atom.{array.space}.or.b32 $0, [$2], $0;"
    mgpu.warpgroup_barrier()
    before = [
        [_assembly(text, _only(array.place(i), on), [x])[0] for i, on, x in zip(*run, strict=True)]
        for run in zip(*map(_entries, (index, where, bits)), strict=True)
    ]
    mgpu.warpgroup_barrier()
    return _fragments(before, like=bits)


def exclusive_sum(scratch: Value, x: Fragments) -> tuple[Fragments, Fragments]:
    """For each int32, the sum of those before it in the threads' order. And the sum of all."""
    own, earlier = _int(0), []
    for register in _entries(x):
        earlier.append([])
        for entry in register:
            earlier[-1].append(own)
            own = arith.addi(own, entry)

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
    sums = [[arith.addi(start, entry) for entry in register] for register in earlier]
    return _fragments(sums, like=x), mgpu.FragmentedArray.splat(total, (), is_signed=True)


class _Array:
    """A one-dimensional ref in global or shared memory."""

    def __init__(self, ref: Value) -> None:
        (self.length,) = ref.type.shape
        self.space = "shared" if mgpu.utils.is_smem_ref(ref.type) else "global"
        self.element = ref.type.element_type
        self.bits = mgpu.bitwidth(self.element)
        self.word = ir.IntegerType.get_signless(self.bits)
        self.start = llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(ref))

    def place(self, index: Value) -> Place:
        inside = arith.cmpi(arith.CmpIPredicate.ult, index, _int(self.length))
        wide = self.start.type
        offset = arith.muli(arith.extui(wide, index), mgpu.c(self.bits // 8, wide))
        return inside, arith.addi(self.start, offset)

    def after(self, place: Place, entries: int) -> Place:
        return place[0], arith.addi(place[1], mgpu.c(entries * self.bits // 8, self.start.type))

    def read(self, wanted: Value, address: Value, fills: Sequence[Value]) -> list[Value]:
        count = len(fills)
        kind = f"v{count}.b{self.bits}" if count > 1 else f"b{self.bits}"
        targets = "{" + ", ".join(f"${i}" for i in range(count)) + "}"
        text = f"@${count} ld.{self.space}.{kind} {targets}, [${count + 1}];"
        words = [arith.bitcast(self.word, fill) for fill in fills]
        loaded = _assembly(text, [wanted, address], words)
        return [arith.bitcast(self.element, word) for word in loaded]


def _only(place: Place, wanted: Value | None) -> Place:
    return place if wanted is None else (arith.andi(place[0], wanted), place[1])


def _assembly(text: str, inputs: Sequence[Value], updated: Sequence[Value] = ()) -> list[Value]:
    """Run PTX whose operands are the `updated` integers, then the `inputs`. Gives the former."""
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


def _entries(x: Fragments) -> list[list[Value]]:
    return [
        [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]
        for register in x.registers.flat
    ]


def _fragments(entries: Sequence[Sequence[Value]], like: Fragments) -> Fragments:
    registers = np.empty_like(like.registers)
    for place, values in zip(np.ndindex(registers.shape), entries, strict=True):
        registers[place] = vector.from_elements(like.registers[place].type, values)
    return mgpu.FragmentedArray(
        _registers=registers, _layout=like.layout, _is_signed=like.is_signed
    )
