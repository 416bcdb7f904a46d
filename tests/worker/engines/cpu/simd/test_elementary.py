import numpy as np
import pytest

from shardctl.shared.models.rope import Rope
from shardctl.worker.engines.common.rope import frequencies
from shardctl.worker.engines.cpu.compiler import kernel
from shardctl.worker.engines.cpu.formats import Rows, float_rows
from shardctl.worker.engines.cpu.jobs import Pointer, integers, scalar
from shardctl.worker.engines.cpu.kernels.rope import RopeTable, tabulate
from shardctl.worker.engines.cpu.simd.elementary import exp, log
from shardctl.worker.engines.cpu.simd.memory import load, store
from shardctl.worker.engines.cpu.thread_pool import Phase
from tests.worker.engines.cpu.phases import run


def exp_and_log(values):
    def both(values, exps, logs):
        for at in range(0, values.size, 16):
            store(exps, at, exp(load(values, at)))
            store(logs, at, log(load(values, at)))

    exps, logs = np.empty_like(values), np.empty_like(values)
    kernel(both)(values, exps, logs)
    return exps, logs


def last_places(actual, expected):
    return np.max(np.abs(actual - expected) / np.spacing(np.abs(expected).astype(np.float32)))


def test_exp_is_accurate():
    values = np.linspace(-87, 88, 160_000, dtype=np.float32)
    assert last_places(exp_and_log(values)[0], np.exp(values.astype(np.float64))) <= 2


def test_log_is_accurate():
    values = np.concatenate([np.geomspace(2e-38, 3e38, 80_000), np.linspace(0.5, 2, 80_000)]).astype(np.float32)
    assert last_places(exp_and_log(values)[1], np.log(values.astype(np.float64))) <= 3


def test_edges():
    exps, logs = exp_and_log(np.float32([0, 1, -np.inf, -88, 1000, np.nan, *[1] * 10]))
    assert (exps[0], exps[2], exps[3], logs[0], logs[1]) == (1, 0, 0, -np.inf, 0)
    assert np.isfinite(exps[4])
    assert np.isnan(exps[5])


@pytest.mark.parametrize(("rope", "stretch"), [(Rope(1e4), 1), (Rope(5e5, "linear", factor=4.0), 4)])
def test_rope_angles_far_into_a_context(rope, stretch):
    speeds = frequencies(rope, head_dim=64, context=256)
    positions, table = np.int32([0, 1, 355, 8191, 1_000_003]), float_rows(5, 64)
    np.testing.assert_allclose(speeds, rope.theta ** (-np.arange(32) / 32) / stretch, rtol=1e-7)
    job = RopeTable(Rows(Pointer(positions), 1), integers(32), Pointer(speeds), 32, 1.0, False, table)
    run(Phase(tabulate, job, scalar(5)))
    angles = np.outer(positions.astype(np.float32), speeds).astype(np.float64)
    np.testing.assert_allclose(table.data.array, np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-7)
