"""Runs kernels by themselves."""

import numpy as np

from shardctl.worker.engines.cpu import workspace
from shardctl.worker.engines.cpu.formats import float_rows, input_rows, matrix_in
from shardctl.worker.engines.cpu.jobs import Pointer, scalar
from shardctl.worker.engines.cpu.kernels.packing import EmbedJob, embed
from shardctl.worker.engines.cpu.kernels.rowwise import EncodeJob, encode
from shardctl.worker.engines.cpu.repacking import packed_panels
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.engines.cpu.weights import packing_phase


def run(*phases):
    pool = ThreadPool(1)
    pool.run(Program(phases))
    pool.close()


def packed(weights, dtype):
    phase, matrix = packing_phase(weights, dtype, threads=1)
    run(phase)
    return matrix


def repacked(rows, format, columns):
    """`rows` are as `read_packed` gives them."""
    return matrix_in(packed_panels(rows, format), format, len(rows[0]), columns)


def product(matrix, inputs):
    rows, columns = inputs.shape
    source, encoded = float_rows(rows, columns), input_rows(matrix.data.element, 32, columns)
    outputs = float_rows(32, 16 * matrix.panels)
    source.data.array[:] = inputs
    count = scalar(rows)
    run(Phase(encode, EncodeJob(source, encoded, columns), count), workspace.product(matrix, encoded, outputs, count))
    return outputs.data.array[:rows]


def embedded(matrix, tokens):
    rows = float_rows(len(tokens), matrix.columns)
    run(Phase(embed, EmbedJob(matrix, Pointer(np.array(tokens, np.int32)), rows, 1.0), scalar(len(tokens))))
    return rows.data.array


def rounded_to_8_bits(inputs, pair_limit=None):
    """As the manual says that a product's inputs are."""
    groups = inputs.reshape(-1, 32)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    if pair_limit:
        pairs = np.abs(groups[:, ::2] + groups[:, 1::2]).max(axis=1, keepdims=True)
        largest = np.maximum(largest, pairs * np.float32(127 / pair_limit))
    levels = np.rint(groups * (np.float32(127) / np.maximum(largest, np.float32(1e-30))))
    return (levels * largest.astype(np.float64) / 127).reshape(inputs.shape)
