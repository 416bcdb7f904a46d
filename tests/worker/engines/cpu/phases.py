"""Runs kernels by themselves."""

from shardctl.worker.engines.cpu.thread_pool import Program, ThreadPool
from shardctl.worker.engines.cpu.weights import packing_phase


def run(*phases):
    pool = ThreadPool(1)
    pool.run(Program(phases))
    pool.close()


def packed(weights, dtype):
    phase, matrix = packing_phase(weights, dtype, threads=1)
    run(phase)
    return matrix
