"""Reads stored weights of any format as float32, and transposes them."""

from shardctl.worker.engines.cpu.jobs import Pointer, by_format
from shardctl.worker.engines.cpu.simd.blocks import (
    WeightGroup,
    has_biases,
    look_up,
    weight_biases,
    weight_scales,
    zero_level,
)
from shardctl.worker.engines.cpu.simd.intrinsics import (
    I32,
    I64,
    LANES,
    Builder,
    IrPointer,
    Tile,
    Value,
    filled,
    intrinsic,
    join,
    pick,
    vector_of,
)
from shardctl.worker.engines.cpu.simd.layouts import GROUP, QUAD_BYTES, Levels
from shardctl.worker.engines.cpu.simd.memory import load_tile
from shardctl.worker.engines.cpu.simd.target import REGISTER_BITS
from shardctl.worker.engines.cpu.simd.vectors import Floats, fma, to_floats

_INTS = vector_of(I32)
_REGISTER_BYTES = REGISTER_BITS // 8


@intrinsic
def transposed(b: Builder, square: Tile) -> Tile:
    """Of 16 vectors. Each round interleaves the first eight with the last eight."""
    half = LANES // 2
    orders = [[lane + second for lane in range(at, at + half) for second in (0, LANES)] for at in (0, half)]
    for _ in range(4):
        square = [pick(b, square[row], order, square[half + row]) for row in range(half) for order in orders]
    return square


def _signed_values(b: Builder, levels: Levels, octets: Value) -> Value:
    if levels.table:
        return look_up(b, list(levels.table), octets)
    if levels.bits == 8:
        return b.xor(octets, octets.type([-128, 0] * (octets.type.count // 2)))
    return b.sub(octets, filled(octets.type, levels.zero))


@intrinsic
def _group_values(b: Builder, panel: IrPointer, index: Value) -> Tile:
    """A vector for each column of a group. The sub-scales of halves count as part of the values."""
    group = WeightGroup(b, panel, index)
    levels = group.layout.levels
    by_register = [group.quads(I64(offset), _REGISTER_BYTES) for offset in range(0, QUAD_BYTES, _REGISTER_BYTES)]
    columns = []
    for registers in zip(*by_register, strict=True):
        quad = b.bitcast(join(b, [_signed_values(b, levels, register) for register in registers]), _INTS)
        columns += [b.ashr(b.shl(quad, filled(_INTS, shift)), filled(_INTS, 24)) for shift in (24, 16, 8, 0)]
    if levels.parts == 2:
        sub_scales = group.sub_factor(0), group.sub_factor(1)
        return [b.mul(values, sub_scales[column // LANES]) for column, values in enumerate(columns)]
    return columns


def _float_columns(panel: Pointer, index: int) -> Floats:
    return load_tile(panel + index * GROUP * LANES, LANES, GROUP)


def _quantised_columns(panel: Pointer, index: int) -> Floats:
    values = to_floats(_group_values(panel, index))
    if has_biases(panel):
        return fma(values + zero_level(panel), weight_scales(panel, index), weight_biases(panel, index))
    return values * weight_scales(panel, index)


# The weights of one group of a panel, as a tile with a vector for each of its 32 columns.
group_columns = by_format(_float_columns, _quantised_columns)
