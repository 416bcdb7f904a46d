"""The buffers of a training job, and the way to its kernels. Serving shares only the threads."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from shardctl.worker.engines.cpu.formats import PanelMatrix, Rows, whole_groups, whole_vectors
from shardctl.worker.engines.cpu.jobs import Pointer, Task, allocate, scalar
from shardctl.worker.engines.cpu.simd.intrinsics import LANES
from shardctl.worker.engines.cpu.thread_pool import Phase, Program, ThreadPool
from shardctl.worker.engines.cpu.training.kernels import attention, products
from shardctl.worker.training.backprop import Floats

# Takes the gradient of an operation's output, which it may change, and gives that of its input. It is called once.
Backward = Callable[[Floats], Floats]


def rows_of(array: Floats) -> Rows:
    """An array whose rows are contiguous, as a kernel takes it."""
    return Rows(Pointer(array, "float32"), array.strides[0] // array.itemsize)


class TrainingWorkspace:
    """Runs kernels on the shard's threads, and lends the arrays that they work on."""

    def __init__(self, pool: ThreadPool, max_rows: int, max_head_dim: int, pause: Callable[[], None]) -> None:
        self.max_rows = max_rows
        self.pause = pause
        self.every_row = Pointer(np.arange(max_rows))
        self.attention_scratch = rows_of(
            allocate(np.float32, pool.threads, attention.scratch_floats(max_rows, max_head_dim))
        )
        self._pool = pool
        self._product_scratch = Pointer(allocate(np.float32, pool.threads, products.SCRATCH_FLOATS), "float32")
        self._free: dict[int, list[memoryview]] = defaultdict(list)  # by the floats that they hold
        self._compiled: set[tuple[Task[Any], str]] = set()

    def floats(self, rows: int, width: int, max_rows: int | None = None) -> Floats:
        """An array with any contents. Once no view of it is left, its memory goes to the next one of that width.

        Fresh memory would cost a page fault for every 4 KB, and the heap would not give it back after the job.
        """
        # An odd number of cache lines, so that the rows of a tile do not compete for one set of the cache.
        stride = whole_groups(width) + LANES
        size = stride * (max_rows or self.max_rows + attention.LINE)
        free = self._free[size]
        memory = free.pop() if free else allocate(np.float32, size).data
        whole = np.frombuffer(memory, np.float32)
        weakref.finalize(whole, free.append, memory)
        return whole.reshape(-1, stride)[:rows, :width]

    def copy(self, array: Floats) -> Floats:
        target = self.floats(*array.shape)
        target[:] = array
        return target

    def run(self, task: Task[Any], job: tuple[Any, ...], chunks: int, element: str = "float32") -> None:
        """`element` is that of any stored weights in the job, since a task is compiled for each."""
        if (task, element) not in self._compiled:
            self._compiled.add((task, element))
            self.pause()
        self._pool.run(Program([Phase(task, job, scalar(chunks))]))

    def multiply(self, left: Floats, right: Floats, target: Floats, accumulate: bool = False) -> Floats:
        """`left @ right`, where `left` may be transposed. The other two have room for whole vectors in their rows."""
        return self._product(products.multiply_arrays, left, rows_of(right), target, accumulate)

    def multiply_forward(self, inputs: Floats, matrix: PanelMatrix, outputs: Floats) -> Floats:
        """`inputs @ matrix.T`."""
        return self._product(products.multiply_forward, inputs, matrix, outputs, accumulate=False)

    def multiply_backward(self, outputs: Floats, matrix: PanelMatrix, inputs: Floats, accumulate: bool) -> Floats:
        """`outputs @ matrix`, for gradients."""
        return self._product(products.multiply_backward, outputs, matrix, inputs, accumulate)

    def _product(self, task: Task[Any], left: Floats, right: Any, target: Floats, accumulate: bool) -> Floats:
        rows, columns = target.shape
        row_stride, column_stride = (stride // left.itemsize for stride in left.strides)
        block_rows, chunks = products.blocks(rows, columns, self._pool.threads)
        job = products.StripProductJob(
            left=products.Strided(Pointer(left, "float32"), row_stride, column_stride),
            right=right,
            target=rows_of(target),
            rows=rows,
            columns=whole_vectors(columns),
            depth=left.shape[1],
            accumulate=accumulate,
            block_rows=block_rows,
            scratch=self._product_scratch,
        )
        self.run(task, job, chunks, right.data.element)
        return target
