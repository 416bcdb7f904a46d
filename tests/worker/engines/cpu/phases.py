"""Runs kernels by themselves."""

from shardctl.worker.engines.cpu.thread_pool import Program, Team
from shardctl.worker.engines.cpu.weights import packing_phase


def run(*phases):
    team = Team(1)
    team.run(Program(phases))
    team.close()


def packed(weights, dtype):
    phase, matrix = packing_phase(weights, dtype, threads=1)
    run(phase)
    return matrix
