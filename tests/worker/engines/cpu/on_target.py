"""Runs in a process of its own, because Numba fixes its target on import.

`digest DTYPE...` prints hashes of results. `emit MACHINE` prints assembly, and executes none of it.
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


def misrounded_halves():
    """Narrow every float16, every tie between two of them, and the floats on either side of each, and widen again."""
    from shardctl.worker.engines.cpu.formats import float_rows
    from shardctl.worker.engines.cpu.jobs import Pointer, scalar
    from shardctl.worker.engines.cpu.kernels.packing import EmbedJob, embed
    from shardctl.worker.engines.cpu.thread_pool import Phase
    from tests.worker.engines.cpu.phases import packed, run

    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    points = np.concatenate([halves, (halves + np.append(halves[1:], halves[-1])) / 2])
    values = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    values = np.concatenate([values, -values]).reshape(16, -1)
    rows = float_rows(*values.shape)
    run(Phase(embed, EmbedJob(packed(values, "f16"), Pointer(np.arange(16, dtype=np.int32)), rows, 1.0), scalar(16)))
    return np.count_nonzero(rows.data.array.view(np.int32) != np.float32(np.float16(values)).view(np.int32))


def emit(machine):
    triple = "-".join([machine, *llvm.get_process_triple().split("-")[1:]])
    llvm.get_process_triple = llvm.get_default_triple = lambda: triple
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    from numba import types

    from shardctl.worker.engines.cpu import compiler, formats, jobs
    from shardctl.worker.engines.cpu.kernels import products

    # Code that comes from the cache cannot be inspected.
    compiler._DiskCache.load_overload = lambda *_: None
    for dtype in ("f16", "q8", "q4"):
        matrix = formats.matrix_in(np.zeros(1024, np.uint8), dtype, 16, 32)
        job = products.ProductJob(
            matrix, formats.input_rows(dtype, 1, 32), formats.float_rows(1, 16), jobs.scalar(), False
        )
        callback = compiler.compile_callback(products.multiply, jobs.PackedJob(job).kind, types.int64, types.int64)
        print(callback._library.get_asm_str())


if __name__ == "__main__":
    if sys.argv[1] == "emit":
        emit(sys.argv[2])
    else:
        print(misrounded_halves(), *map(digest, sys.argv[2:]))
