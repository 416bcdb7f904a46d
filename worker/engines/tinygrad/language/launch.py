"""Calling a kernel."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import wraps
from typing import NamedTuple, ParamSpec

from tinygrad import Device, UOp

from shardctl.worker.engines.tinygrad.language.arrays import Array
from shardctl.worker.engines.tinygrad.language.compiler import compile_trace
from shardctl.worker.engines.tinygrad.language.device_features import features_of
from shardctl.worker.engines.tinygrad.language.program import Launch, enqueue
from shardctl.worker.engines.tinygrad.language.trace import Trace

_Arguments = ParamSpec("_Arguments")


class _Compiled(NamedTuple):
    """A kernel for one form of its arguments."""

    program: UOp
    used: list[int]  # for each of its parameters, which of the arguments' buffers it is


def kernel(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Make a function into a kernel: calling it runs it on the device, after all that were called before.

    Its arguments are arrays and constants, also inside tuples, lists and dataclasses. It is compiled once for each
    form of them, so it may depend on nothing else.
    """
    compiled: dict[Hashable, _Compiled] = {}
    name = f"shard{function.__name__}"  # `rotate` and `mix` alone are taken in OpenCL

    @wraps(function)
    def launch(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> None:
        buffers: list[UOp] = []
        form = _form_of((arguments, tuple(keywords.items())), buffers)
        device = buffers[0].device
        key = Device[device].renderer, features_of(device), form
        if key not in compiled:
            trace = Trace(Device[device].renderer, features_of(device))
            with trace.active():
                function(*arguments, **keywords)
            compiled[key] = _Compiled(compile_trace(trace, name), [buffers.index(each) for each in trace.parameters])
        program, used = compiled[key]
        enqueue(Launch(program, [buffers[index] for index in used]))

    return launch


def _form_of(argument: object, buffers: list[UOp]) -> Hashable:
    """All of it but which buffers it has. Those are added to the list."""
    if isinstance(argument, Array):
        if argument.buffer not in buffers:
            buffers.append(argument.buffer)
        count = _form_of(argument.count, buffers)
        return buffers.index(argument.buffer), argument.dtype, argument.shape, argument.offset, count
    if isinstance(argument, tuple | list):
        return type(argument), *(_form_of(each, buffers) for each in argument)
    if dataclasses.is_dataclass(argument):
        fields = dataclasses.fields(argument)
        return argument.__class__.__qualname__, _form_of([getattr(argument, each.name) for each in fields], buffers)
    return argument
