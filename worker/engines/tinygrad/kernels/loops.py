"""The vocabulary that kernels are written in, and the only place that knows how a GPU's threads are arranged.

A kernel is a function of `Loops` and of buffers, which returns its last store. It runs once, to build the
expression that tinygrad compiles. Its counts may be variables, so one kernel serves any step.
"""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.codegen import to_program
from tinygrad.dtype import DType
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import AxisType, KernelInfo, Ops

from shardctl.worker.engines.tinygrad.backend import enqueue

_THREADS_FOR_OUTPUTS = 128
_THREADS_FOR_A_SUM = 32
_UNROLLED_TERMS = 8


class SymbolicCount(NamedTuple):
    """A number from 1 to `most`, given when a program runs.

    tinygrad holds it less one, since it builds a CUDA graph with every variable at 0 and a grid cannot be empty.
    """

    name: str
    most: int

    def of(self, value: int) -> UOp:
        """Bound to a value, for running a program."""
        return UOp.variable(self.name, 0, self.most - 1).bind(value - 1)

    @property
    def value(self) -> UOp | int:
        """As a kernel reads it."""
        return 1 if self.most == 1 else UOp.variable(self.name, 0, self.most - 1, param=True) + 1


def rows_in(buffer: UOp) -> UOp | int:
    """How many of its rows are in use."""
    return SymbolicCount("rows", buffer.shape[0]).value


def as_index(value: UOp, size: int) -> UOp:
    """The bounds let tinygrad keep its index arithmetic in 32 bits."""
    return value.clip(0, size - 1).cast(dtypes.weakint)


class Terms(NamedTuple):
    """The index of an inner loop, such as that of a sum or a maximum."""

    index: UOp
    ranges: tuple[UOp, ...]  # the loops that make it up; none if there is only one term

    def sum(self, term: UOp, *outer: "Terms") -> UOp:
        return term.reduce(*(each for terms in (*outer, self) for each in terms.ranges), arg=Ops.ADD)

    def max(self, term: UOp, *outer: "Terms") -> UOp:
        return term.reduce(*(each for terms in (*outer, self) for each in terms.ranges), arg=Ops.MAX)


class Loops:
    """The loops of one kernel while it is built, arranged for a GPU or for a processor."""

    def __init__(self, is_gpu: bool) -> None:
        self.is_gpu = is_gpu
        self.outputs: list[UOp] = []  # the loops over outputs
        self._ranges = 0  # how many loops there are, which numbers them

    def each(self, count: UOp | int, *sizes: int) -> list[UOp]:
        """Indices of outputs that are computed by one thread each. Neighbours in the last size run together."""
        width = math.gcd(sizes[-1], _THREADS_FOR_OUTPUTS) if self.is_gpu else 1
        *indices, last = self.each_shared(count, *sizes[:-1], sizes[-1] // width)
        return [*indices, last * width + self._output(width, AxisType.LOCAL)]

    def each_shared(self, count: UOp | int, *sizes: int) -> list[UOp]:
        """Indices of outputs that are computed by a group of threads each, which divide `shared_terms` among them."""
        # As one range, since only the first axis of a grid may be long.
        flat = self._output(count * math.prod(sizes), AxisType.GLOBAL if self.is_gpu else AxisType.WEAK)
        inner = [flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
        return [flat // math.prod(sizes), *inner]

    def together(self, size: int) -> UOp:
        """An index of outputs that one thread keeps in its registers, to use what it loads several times."""
        return self._output(size, AxisType.UPCAST)

    def in_turn(self, count: UOp | int) -> Terms:
        """An index that one thread goes through in order, for stores that depend on earlier ones."""
        return self._terms(count, AxisType.LOOP)

    def terms(self, count: UOp | int) -> Terms:
        return self._terms(count, AxisType.REDUCE)

    def unrolled_terms(self, size: int) -> Terms:
        run = math.gcd(size, _UNROLLED_TERMS)
        return self._nested(self.terms(size // run), run, AxisType.UNROLL)

    def shared_terms(self, size: int, run: int = _UNROLLED_TERMS) -> Terms:
        """A GPU's threads take turns at runs of terms, so that together they read one stretch of memory."""
        run = math.gcd(size, run)
        threads = math.gcd(size // run, _THREADS_FOR_A_SUM) if self.is_gpu else 1
        turns = self._nested(self.terms(size // run // threads), threads, AxisType.GROUP_REDUCE)
        return self._nested(turns, run, AxisType.UNROLL)

    def _terms(self, count: UOp | int, kind: AxisType) -> Terms:
        index = self._range(count, kind)
        if index.op is Ops.RANGE:
            return Terms(index, ranges=(index,))
        return Terms(index, ranges=())

    def _nested(self, outer: Terms, size: int, kind: AxisType) -> Terms:
        if size == 1:
            return outer
        inner = self._range(size, kind)
        return Terms(outer.index * size + inner, (*outer.ranges, inner))

    def _output(self, count: UOp | int, kind: AxisType) -> UOp:
        index = self._range(count, kind)
        if index.op is Ops.RANGE:
            self.outputs.append(index)
        return index

    def _range(self, count: UOp | int, kind: AxisType) -> UOp:
        if isinstance(count, int) and count == 1:
            return UOp.const(0)
        self._ranges += 1
        return UOp.range(count, self._ranges, kind)


class _Parameter(NamedTuple):
    """A buffer as a kernel is compiled for it."""

    shape: tuple[int, ...]
    dtype: DType
    slot: int  # its place among the arguments


def launch(kernel: Callable[..., UOp], target: Tensor, *sources: Tensor, **constants: Hashable) -> Tensor:
    """Run the kernel after all that were launched before it, and return `target`."""
    tensors = target, *sources
    parameters = tuple(_Parameter(tensor.shape, tensor.dtype, slot) for slot, tensor in enumerate(tensors))
    program = _compiled(kernel, target.device, parameters, **constants)
    used = program.arg.globals
    if len(used) < len(tensors):
        # A table that can hold only zeros is optimised away, and several back ends mistake arguments after such a gap.
        order = [*used, *(slot for slot in range(len(tensors)) if slot not in used)]
        parameters = tuple(each._replace(slot=order.index(each.slot)) for each in parameters)
        program = _compiled(kernel, target.device, parameters, **constants)
    enqueue(program, [tensors[slot] for slot in used])
    return target


def result_for(x: Tensor, width: int | None = None, dtype: str = "float32") -> Tensor:
    """Room for as many rows as `x` has."""
    return Tensor.empty(x.shape[0], width or x.shape[1], dtype=dtype, device=x.device)


@cache
def _compiled(
    kernel: Callable[..., UOp], device: str, parameters: tuple[_Parameter, ...], **constants: Hashable
) -> UOp:
    renderer = Device[device].renderer
    loops = Loops(is_gpu=renderer.has_local)
    buffers = [UOp.placeholder(each.shape, each.dtype, each.slot) for each in parameters]
    body = kernel(loops, *buffers, **constants).end(*loops.outputs)
    name = f"shard{kernel.__name__}"  # `rotate` and `mix` alone are taken in OpenCL
    info = KernelInfo(name, opts_to_apply=(), estimates=Estimates())  # real estimates would be evaluated at each launch
    # A tag keeps tinygrad from splitting loops. Where it splits a group of threads into equal parts, it sums wrongly.
    return to_program(body.sink(arg=info).rtag(1 if loops.is_gpu else None), renderer)
