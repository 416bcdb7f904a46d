"""Programs: kernels that are recorded once, and then launched together as one graph."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

from tinygrad import UOp
from tinygrad.engine.jit import graph_split_rewrite
from tinygrad.engine.realize import get_graph_runtime, run_linear
from tinygrad.uop.ops import Ops

from shardctl.worker.engines.tinygrad.language.arrays import Array


class Launch(NamedTuple):
    """A compiled kernel, with the buffers to run it on."""

    kernel: UOp
    buffers: list[UOp]


_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


def enqueue(launch: Launch) -> None:
    """Run it, or add it to the program that is being recorded."""
    launches = _recorded.get()
    if launches is None:
        _run(_in_order([launch]))
    else:
        launches.append(launch)


class Scratch:
    """The memory of temporary arrays, for programs that run one at a time. It is least if the largest is made first."""

    def __init__(self) -> None:
        self._buffers: list[UOp] = []

    def place(self, launches: Sequence[Launch], kept: Sequence[UOp]) -> dict[UOp, UOp]:
        """A buffer for each temporary one, which is free again after its last use unless it is among `kept`."""
        last_uses = {buffer: index for index, launch in enumerate(launches) for buffer in launch.buffers}
        free = list(self._buffers)
        places: dict[UOp, UOp] = {}
        for index, launch in enumerate(launches):
            temporaries = [buffer for buffer in launch.buffers if not buffer.buffer.is_allocated()]
            for buffer in temporaries:
                if buffer not in places:
                    places[buffer] = self._take(free, buffer)
            free += [places[buffer] for buffer in temporaries if last_uses[buffer] == index and buffer not in kept]
        return places

    def _take(self, free: list[UOp], wanted: UOp) -> UOp:
        large_enough = [buffer for buffer in free if buffer.max_numel() >= wanted.max_numel()]
        if large_enough:
            smallest = min(large_enough, key=UOp.max_numel)
            free.remove(smallest)
            return smallest
        buffer = UOp.new_buffer(wanted.device, wanted.max_numel(), wanted.dtype)
        buffer.buffer.ensure_allocated()
        self._buffers.append(buffer)
        return buffer


class DeviceProgram:
    """The kernels that a function launches. Making it compiles them and takes all their memory, but runs nothing."""

    def __init__(self, function: Callable[[], Sequence[Array]], scratch: Scratch) -> None:
        self.launches: list[Launch] = []
        token = _recorded.set(self.launches)
        try:
            results = function()
        finally:
            _recorded.reset(token)
        places = scratch.place(self.launches, kept=[result.buffer for result in results])
        self.launches = [Launch(kernel, [places.get(each, each) for each in used]) for kernel, used in self.launches]
        # What the function returned. They hold until another program runs in the same scratch memory.
        self.results = [replace(result, buffer=places.get(result.buffer, result.buffer)) for result in results]
        self._calls = graph_split_rewrite(_in_order(self.launches))  # one graph, on a device that has them
        for call in self._calls.src:
            if call.src[0].op is Ops.CUSTOM_FUNCTION:
                get_graph_runtime(call.src[0], ())  # builds it, which the first step would otherwise wait for

    def __call__(self) -> None:
        """On a GPU it returns at once. Reading an array waits."""
        _run(self._calls)


def _in_order(launches: Sequence[Launch]) -> UOp:
    return UOp(Ops.LINEAR, src=tuple(launch.kernel.call(*launch.buffers) for launch in launches))


def _run(calls: UOp) -> None:
    run_linear(calls, jit=True, update_stats=False)
