"""Runs in a process of its own, because Numba fixes its target on import.

`digest FORMAT...` prints hashes of results. `emit MACHINE FORMAT...` prints assembly, and executes none of it.
"""

import hashlib
import sys

import llvmlite.binding as llvm
import numpy as np


def digest(dtype):
    from tests.models import TINY, describe
    from tests.worker.engines.pipeline import Pipeline, some_tokens

    with Pipeline(describe(TINY, dtype), threads=2) as pipeline:
        logits = [pipeline.feed(0, some_tokens(count, count), count) for count in (37, 1, 2, 3, 14, 1)]
    return hashlib.sha256(np.concatenate(logits)).hexdigest()[:16]


def block_digest(name):
    """Of a ggml type's products and embeddings. Some rows of each side have extreme levels, which might saturate."""
    from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
    from tests.ggml import random_blocks, with_extreme_levels
    from tests.worker.engines.cpu.phases import embedded, product, repacked

    matrix = repacked((with_extreme_levels(name, random_blocks(name, 40, 512)),), PackedGgml(name), 512)
    inputs = np.random.default_rng(0).integers(-999, 1000, (11, 512)).astype(np.float32)
    inputs[:3] = np.float32([[1], [-1], [0]])
    results = [product(matrix, inputs), product(matrix, inputs[:1]), embedded(matrix, range(40))]
    return hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest()[:16]


def misrounded_halves():
    """Narrow every float16, every tie between two of them, and the floats on either side of each, and widen again."""
    from tests.worker.engines.cpu.phases import embedded, packed

    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    points = np.concatenate([halves, (halves + np.append(halves[1:], halves[-1])) / 2])
    values = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    values = np.concatenate([values, -values]).reshape(16, -1)
    rows = embedded(packed(values, "f16"), range(16))
    return np.count_nonzero(rows.view(np.int32) != np.float32(np.float16(values)).view(np.int32))


def emit(machine, *names):
    triple = "-".join([machine, *llvm.get_process_triple().split("-")[1:]])
    llvm.get_process_triple = llvm.get_default_triple = lambda: triple
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    from numba import types

    from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
    from shardctl.worker.engines.cpu import compiler, formats, jobs, workspace

    # Code that comes from the cache cannot be inspected.
    compiler._DiskCache.load_overload = lambda *_: None
    for name in names:
        format = name if name.islower() else PackedGgml(name)
        matrix = formats.matrix_in(np.zeros(8192, np.uint8), format, 16, 256)
        inputs = formats.input_rows(matrix.data.element, 1, 256)
        phase = workspace.product(matrix, inputs, formats.float_rows(1, 16), jobs.scalar())
        callback = compiler.compile_callback(phase.task, jobs.PackedJob(phase.job).kind, types.int64, types.int64)
        print(callback._library.get_asm_str())


if __name__ == "__main__":
    if sys.argv[1] == "emit":
        emit(*sys.argv[2:])
    else:
        print(misrounded_halves(), *(digest(name) if name.islower() else block_digest(name) for name in sys.argv[2:]))
