"""Reads the parts of quantised blocks, as layouts.py describes them. A group is given by its panel and its number."""

from collections.abc import Iterator
from functools import reduce

from shardctl.worker.engines.cpu.simd.intrinsics import (
    F32,
    I1,
    I8,
    I32,
    I64,
    LANES,
    Builder,
    IrPointer,
    Tile,
    Value,
    call,
    filled,
    intrinsic,
    join,
    pick,
    repeat,
    vector_of,
)
from shardctl.worker.engines.cpu.simd.layouts import GROUP, QUAD_BYTES, BlockLayout, bit_fields
from shardctl.worker.engines.cpu.simd.memory import read_vector
from shardctl.worker.engines.cpu.simd.target import AVX2, AVX512, NEON, REGISTER_BITS

_INTS = vector_of(I32)
_FLOATS = vector_of(F32)
_TABLE_BYTES = 16


class WeightGroup:
    """One group of a panel, in the LLVM code that is being emitted."""

    def __init__(self, b: Builder, panel: IrPointer, index: Value) -> None:
        self.layout = BlockLayout.of(panel.element)
        self._b = b
        self._block = panel.plus(b, b.mul(b.udiv(index, I64(self.layout.groups)), I64(self.layout.size)))
        self._place = b.urem(index, I64(self.layout.groups))

    def quads(self, offset: Value, size: int) -> Iterator[Value]:
        """The levels of every four columns: `size` bytes of each quad, from `offset` on."""
        b, bits = self._b, self.layout.levels.bits
        first = self._block.plus(b, b.add(b.mul(self._place, I64(bits * QUAD_BYTES)), offset))
        octets = vector_of(I8, size)
        stored: list[Value] = []
        for fields in bit_fields(bits):
            if fields[-1].quad == len(stored):
                stored.append(first.plus(b, len(stored) * QUAD_BYTES).read(b, octets))
            pieces = [
                b.and_(b.lshr(stored[field.quad], filled(octets, field.shift)), filled(octets, field.mask))
                for field in fields
            ]
            yield reduce(b.or_, pieces)

    def sub_factor(self, number: int) -> Value:
        """Its sub-scales come first, and then its sub-bias. All of them lie within two bytes."""
        b, layout = self._b, self.layout
        width = layout.sub_factors * layout.sub_bits
        first_bit = b.mul(self._place, I64(width))
        octets = self._block.plus(b, layout.sub_factors_at).plus(b, b.mul(b.lshr(first_bit, I64(3)), I64(LANES)))
        if layout.sub_bits == 8:
            return b.sext(octets.plus(b, number * LANES).read(b, vector_of(I8)), _INTS)
        low, high = (b.zext(octets.plus(b, at).read(b, vector_of(I8)), _INTS) for at in (0, LANES))
        skipped = repeat(b, b.trunc(b.and_(first_bit, I64(7)), I32))
        both = b.lshr(b.or_(low, b.shl(high, filled(_INTS, 8))), skipped)
        topmost = b.shl(both, filled(_INTS, 32 - (number + 1) * layout.sub_bits))
        return (b.lshr if layout.has_biases else b.ashr)(topmost, filled(_INTS, 32 - layout.sub_bits))

    def factor(self, at: int, sub_factor: int | None) -> Value:
        """The block's scales or biases, times that sub-factor. The product is exact."""
        b = self._b
        factors = read_vector(b, IrPointer(self._block.plus(b, at).pointer, self.layout.factors))
        return factors if sub_factor is None else b.fmul(factors, b.sitofp(self.sub_factor(sub_factor), _FLOATS))


def look_up(b: Builder, table: list[int], indices: Value) -> Value:
    """Replace each byte, which is below 16, by that entry of the table."""
    octets = indices.type
    entries = octets(table * (octets.count // _TABLE_BYTES))
    if octets.count * 8 == REGISTER_BITS and (AVX2 or NEON):
        x86_name = "x86.avx512.pshuf.b.512" if AVX512 else "x86.avx2.pshuf.b"
        return call(b, "llvm.aarch64.neon.tbl1.v16i8" if NEON else f"llvm.{x86_name}", octets, entries, indices)
    found = indices
    for lane in map(I32, range(octets.count)):
        found = b.insert_element(found, b.extract_element(entries, b.extract_element(indices, lane)), lane)
    return found


@intrinsic
def weight_bits(b: Builder, panel: IrPointer) -> Value:
    return I64(BlockLayout.of(panel.element).levels.bits)


@intrinsic
def zero_level(b: Builder, panel: IrPointer) -> Value:
    return I64(BlockLayout.of(panel.element).levels.zero)


@intrinsic
def has_biases(b: Builder, panel: IrPointer) -> Value:
    return I1(BlockLayout.of(panel.element).has_biases)


@intrinsic
def group_share(b: Builder, panel: IrPointer) -> Value:
    """A group's part of the bytes of a block."""
    layout = BlockLayout.of(panel.element)
    return I64(layout.size // layout.groups)


@intrinsic
def scales_distance(b: Builder, panel: IrPointer) -> Value:
    """How far beyond its own share of a block the first group finds its scales."""
    layout = BlockLayout.of(panel.element)
    return I64(layout.size - layout.size // layout.groups)


@intrinsic
def quads_of(b: Builder, block: IrPointer) -> IrPointer:
    """The block's levels as int32, one for each row of each quad."""
    return IrPointer(block.pointer, "int32")


@intrinsic
def scales_of(b: Builder, block: IrPointer) -> IrPointer:
    layout = BlockLayout.of(block.element)
    return IrPointer(block.plus(b, layout.scales_at).pointer, layout.factors)


@intrinsic
def weight_scales(b: Builder, panel: IrPointer, index: Value) -> Tile:
    """For each row, what the group's values are multiplied by. The sub-scales of halves count as part of the values."""
    group = WeightGroup(b, panel, index)
    layout = group.layout
    return [group.factor(layout.scales_at, 0 if layout.sub_bits and layout.levels.parts == 1 else None)]


@intrinsic
def weight_biases(b: Builder, panel: IrPointer, index: Value) -> Tile:
    group = WeightGroup(b, panel, index)
    layout = group.layout
    if not layout.has_biases:
        return [filled(_FLOATS, 0.0)]
    return [group.factor(layout.biases_at, 1 if layout.sub_bits else None)]


@intrinsic
def row_values(b: Builder, panel: IrPointer, column: Value, row: Value) -> Tile:
    """The values of 16 consecutive weights of one row, from a column that is a multiple of 16."""
    group = WeightGroup(b, panel, b.udiv(column, I64(GROUP)))
    levels = group.layout.levels
    is_second_half = b.trunc(b.udiv(column, I64(LANES)), I1)
    both = join(b, list(group.quads(b.mul(row, I64(4)), 4)))
    octets = b.select(is_second_half, pick(b, both, range(LANES, GROUP)), pick(b, both, range(LANES)))
    if levels.table:
        values = b.sext(look_up(b, list(levels.table), octets), _INTS)
    elif levels.bits == 8:
        values = b.sext(b.xor(octets, octets.type([-128, 0] * (LANES // 2))), _INTS)
    else:
        values = b.sub(b.zext(octets, _INTS), filled(_INTS, levels.zero))
    if levels.parts == 2:
        sub_scales = b.select(is_second_half, group.sub_factor(1), group.sub_factor(0))
        values = b.mul(values, repeat(b, b.extract_element(sub_scales, row)))
    return [values]
