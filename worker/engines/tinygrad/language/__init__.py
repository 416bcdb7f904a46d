"""The language that kernels are written in. Kernels import it as `k`.

A kernel is a Python function that says what one thread does. Threads come in groups that share some memory, and a
group is made of warps of 32 lanes. A processor has groups of one thread, so a kernel takes these sizes from `threads`
and `lanes`. The function runs once for each shape, to list tinygrad's `UOp`s in the order in which they will execute.
So Python's own `for` and `if` are decided then, and `loop` and `when` on the device.
"""

from shardctl.worker.engines.tinygrad.language.arrays import Array, Variable, registers, shared
from shardctl.worker.engines.tinygrad.language.control import (
    barrier,
    each,
    grid,
    grid_of_rows,
    keep_order,
    lane,
    lanes,
    loop,
    only_if,
    repeat_while,
    spread,
    spread_over_warp,
    thread,
    threads,
    warp,
    warps,
    when,
)
from shardctl.worker.engines.tinygrad.language.elementary import cosine_and_sine, exp, exp2, log, reciprocal, sigmoid, sqrt, tanh
from shardctl.worker.engines.tinygrad.language.features import Features, features_of
from shardctl.worker.engines.tinygrad.language.launch import kernel
from shardctl.worker.engines.tinygrad.language.packed import (
    dot_bytes,
    multiply_add_halves,
    multiply_tiles,
    pack_halves,
    pack_small_halves,
    permute_bytes,
    unpack_bfloats,
    unpack_halves,
)
from shardctl.worker.engines.tinygrad.language.program import Program, Scratch
from shardctl.worker.engines.tinygrad.language.reductions import (
    group_max,
    group_sum,
    over_group,
    over_warp,
    shuffle,
    warp_max,
    warp_sum,
)
from shardctl.worker.engines.tinygrad.language.trace import features
from shardctl.worker.engines.tinygrad.language.values import (
    FLOAT,
    INT,
    WORD,
    Index,
    Number,
    Value,
    constant,
    maximum,
    minimum,
    total_of,
    where,
)

__all__ = [
    "FLOAT",
    "INT",
    "WORD",
    "Array",
    "Features",
    "Index",
    "Number",
    "Program",
    "Scratch",
    "Value",
    "Variable",
    "barrier",
    "constant",
    "cosine_and_sine",
    "dot_bytes",
    "each",
    "exp",
    "exp2",
    "features",
    "features_of",
    "grid",
    "grid_of_rows",
    "group_max",
    "group_sum",
    "keep_order",
    "kernel",
    "lane",
    "lanes",
    "log",
    "loop",
    "maximum",
    "minimum",
    "multiply_add_halves",
    "multiply_tiles",
    "only_if",
    "over_group",
    "over_warp",
    "pack_halves",
    "pack_small_halves",
    "permute_bytes",
    "reciprocal",
    "registers",
    "repeat_while",
    "shared",
    "shuffle",
    "sigmoid",
    "spread",
    "spread_over_warp",
    "sqrt",
    "tanh",
    "thread",
    "threads",
    "total_of",
    "unpack_bfloats",
    "unpack_halves",
    "warp",
    "warp_max",
    "warp_sum",
    "warps",
    "when",
    "where",
]
