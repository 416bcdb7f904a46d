"""The language of kernels means the same on a processor, in tinygrad's emulator, and as CUDA C."""

import numpy as np
import pytest

pytest.importorskip("tinygrad")

from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.memory import allocate, read, result_for, upload, write

everywhere = pytest.mark.parametrize("device", ["CPU", "PYTHON", "CUDA"], indirect=True)
random = np.random.default_rng(0)


@k.kernel
def _shares(out, x):
    (row,) = k.grid_of_rows(x, threads=64)
    total = k.Variable(0.0)
    for column in k.spread(x.shape[1]):
        total.value += k.exp(x[row, column])
    whole = k.group_sum(total.value)
    for column in k.spread(x.shape[1], unroll=2):
        out[row, column] = k.exp(x[row, column]) / whole


@everywhere
def test_a_program_computes_only_the_rows_in_use(device):
    values = random.standard_normal((3, 70), np.float32)
    count = upload(device, k.INT, np.int32([2]))
    x = allocate(device, k.FLOAT, 3, 70, count=count)
    out = upload(device, k.FLOAT, np.zeros((3, 70)))

    def twice():
        between = result_for(x)
        _shares(between, x)
        _shares(out, between)
        return []

    program = k.DeviceProgram(twice, k.Scratch())
    write(x, values)
    program()
    for _ in range(2):
        values = np.exp(values) / np.exp(values).sum(axis=1, keepdims=True)
    values[2] = 0
    np.testing.assert_allclose(read(out), values, rtol=1e-5)


@everywhere
def test_a_variable_is_read_where_the_kernel_reads_it(device):
    @k.kernel
    def _fibonacci(out):
        _, column = k.each(out, 1)
        before, latest, goes_on = k.Variable(0), k.Variable(1), k.Variable(True)
        with k.repeat_while(goes_on):
            old = before.value
            before.value = latest.value
            latest.value += old
            goes_on.value = latest.value < 100
        out[0, column] = latest.value - -1

    out = allocate(device, k.INT, 1, 1)
    _fibonacci(out)
    assert read(out).item() == 145


@everywhere
def test_packed_numbers_are_numpys(device):
    @k.kernel
    def _round_trip(words, back, dots, x):
        row, _ = k.each(x, 1)
        word = k.pack_halves(*x.load((row, 0), 2))
        words[row] = word
        back.store((row, 0), k.unpack_halves(word))
        dots[row] = k.dot_bytes(word, word >> 3, 5)

    edges = [0, -0.0, 1e9, -65520, 2**-25, 3 * 2**-25, 2**-14 - 2**-26, 1 + 2**-11, 1 + 3 * 2**-11, 6e-5]
    values = np.float32([*edges, *(random.standard_normal(20) * 10.0 ** random.integers(-8, 4, 20))]).reshape(-1, 2)
    words, back, dots = allocate(device, k.WORD, 15), allocate(device, k.FLOAT, 15, 2), allocate(device, k.INT, 15)
    _round_trip(words, back, dots, upload(device, k.FLOAT, values))
    halves = values.clip(-65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(read(words), halves.view(np.uint32)[:, 0])
    np.testing.assert_array_equal(read(back), halves)
    first, second = (each.view(np.int8).astype(int) for each in (halves, halves.view(np.uint32) >> 3))
    np.testing.assert_array_equal(read(dots), (first * second).sum(axis=1) + 5)


@pytest.mark.parametrize("device", ["CPU", "CUDA"], indirect=True)
def test_angles_are_exact_at_the_end_of_a_long_context(device):
    @k.kernel
    def _turn(out, x):
        row, _ = k.each(x, 1)
        out.store((row, 0), k.cosine_and_sine(x[row]))

    radians = np.float32(2 ** random.uniform(-10, 19.5, 300))
    out = allocate(device, k.FLOAT, 300, 2)
    _turn(out, upload(device, k.FLOAT, radians))
    exact = radians.astype(np.float64)
    np.testing.assert_allclose(read(out), np.column_stack([np.cos(exact), np.sin(exact)]), atol=2e-6)


@pytest.mark.parametrize("device", ["PYTHON", "CUDA"], indirect=True)
def test_tensor_cores_and_shuffles(device):
    @k.kernel
    def _product(out, left, right):
        k.grid(1, threads=32)
        group, pair = k.lane() // 4, k.lane() % 4
        totals = k.registers(k.FLOAT, 4, fill=1.0)
        lefts = [left[group + 8 * (part % 2), pair + 4 * (part // 2)] for part in range(4)]
        k.multiply_tiles(totals, lefts, [right[group, pair], right[group, pair + 4]])
        for part in range(4):
            mirrored = k.shuffle(totals[part], k.lane() ^ 3)
            out[group + 8 * (part // 2), (3 - pair) * 2 + part % 2] = mirrored

    left, right = (random.standard_normal((rows, 16)).astype(np.float16) for rows in (16, 8))
    out = allocate(device, k.FLOAT, 16, 8)
    _product(out, *(upload(device, k.WORD, each.view(np.uint32)) for each in (left, right)))
    np.testing.assert_allclose(read(out), np.float32(left) @ np.float32(right).T + 1, atol=1e-5)


@pytest.mark.parametrize("device", ["CUDA"], indirect=True)
def test_the_simulated_card_refuses_what_a_card_would(device, card):
    @k.kernel
    def _misaligned(x):
        k.grid(1, threads=1)
        x[0] = x.load(1, 4)[0]

    @k.kernel
    def _divided(x):
        k.grid(1, threads=64)
        with k.when(k.warp().eq(0)):
            k.barrier()
        x[0] = 1.0

    for kernel, fault in (_misaligned, "misaligned"), (_divided, "launch failure"):
        with pytest.raises(RuntimeError, match=fault):
            kernel(allocate(device, k.FLOAT, 8))
