"""The machine's speed, through NumPy, since the kernels are compiled only once a model is known."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.engines.common.timing import rate

# More than most processors' caches.
_STREAMED_BYTES = 128 << 20
# What whole steps reach of a bare read, since they also normalise, attend, sample and wait for each other.
_SHARE_OF_BANDWIDTH = 0.8
# Products this small stay on the thread that asks for them.
_SIDE = 64
_PRODUCTS = 400


def measure(threads: int) -> Speeds:
    data = np.ones(_STREAMED_BYTES // 4, np.int32)
    squares = np.ones((8, _SIDE, _SIDE), np.float32)
    shares = np.array_split(data, threads)

    def multiply(_: int) -> None:
        products = np.empty_like(squares)
        for _ in range(_PRODUCTS // len(squares)):
            np.matmul(squares, squares, out=products)

    with ThreadPoolExecutor(threads) as pool:

        def on_all_threads(work: Callable[[int], object]) -> Callable[[], object]:
            return lambda: list(pool.map(work, range(threads)))

        bandwidth = rate(on_all_threads(lambda thread: shares[thread].max()), _SHARE_OF_BANDWIDTH * data.nbytes)
        multiply_adds = rate(on_all_threads(multiply), threads * _PRODUCTS * _SIDE**3)
    return Speeds(bandwidth, multiply_adds)
