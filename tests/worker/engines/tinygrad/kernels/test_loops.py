import numpy as np

from tests.worker.engines.tinygrad.kernels.test_matrices import on_device


def test_a_buffer_that_is_optimised_away_leaves_no_gap_among_the_arguments(monkeypatch):
    """The processor's back end would not mind, but OpenCL's and Metal's take arguments by their numbers."""
    from shardctl.worker.engines.tinygrad import backend
    from shardctl.worker.engines.tinygrad.kernels import loops

    def _pick(own_loops, out, table, x):
        row, column = own_loops.each(1, 4)
        return out[row, column].store(x[loops.as_index(table[row], x.shape[0]), column])

    def enqueue(program, tensors):
        assert program.arg.globals == (0, 1)
        backend.enqueue(program, tensors)

    monkeypatch.setattr(loops, "enqueue", enqueue)
    x = on_device(np.float32([[1, 2, 3, 4]]))
    with backend.compiling():
        picked = loops.launch(_pick, loops.result_for(x), on_device(np.int32([9])), x)
    assert backend.read(picked).tolist() == [[1, 2, 3, 4]]
