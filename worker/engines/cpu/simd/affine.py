"""Blocks of MLX's affine weights: the quads of one or more groups, as in q8 or q4, then 16 scales and 16 biases.

The element type names the block, as in `q4/64/bfloat16`: its levels, its columns, and the type of the rest.
"""

from shardctl.worker.engines.cpu.simd.groups import BITS, GROUP, block_bytes, block_shape
from shardctl.worker.engines.cpu.simd.intrinsics import I64, LANES, Builder, IrPointer, Value, intrinsic


@intrinsic
def levels_of(b: Builder, block: IrPointer, group: Value) -> IrPointer:
    """One of the block's groups, to be read like a block of q8 or q4."""
    levels, _, _ = block_shape(block.element)
    return IrPointer(block.plus(b, b.mul(group, I64(LANES * GROUP * BITS[levels] // 8))).pointer, levels)


@intrinsic
def factors_of(b: Builder, block: IrPointer) -> IrPointer:
    """The scales, and the biases after them."""
    _, _, factor_bytes = block_shape(block.element)
    start = block.plus(b, block_bytes(block.element) - LANES * factor_bytes)
    return IrPointer(start.pointer, block.element.rpartition("/")[2])
