"""The way from a kernel's trace to a program that tinygrad can launch."""

from importlib.resources import files

from tinygrad import UOp
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo

from shardctl.worker.engines.tinygrad.language.trace import Trace

INTRINSICS = files(__package__).joinpath("intrinsics.cuh").read_text()


def compile_trace(trace: Trace, name: str) -> UOp:
    """tinygrad keeps the compiled code on disk, by its source."""
    sink = UOp(Ops.SINK, arg=KernelInfo(name, estimates=Estimates()))
    source = trace.renderer.render([*trace.uops, sink])
    slots = tuple(range(len(trace.parameters)))
    written = tuple(slot for slot, buffer in enumerate(trace.parameters) if buffer in trace.written)
    if trace.features.has_intrinsics:
        source = INTRINSICS + _with_read_only(source, [slot for slot in slots if slot not in written])
    binary = trace.renderer.compiler.compile_cached(source)
    info = ProgramInfo(
        name,
        global_size=(trace.groups, 1, 1),
        local_size=(trace.threads, 1, 1),
        globals=slots,
        outs=written,
        ins=slots,
        target=trace.renderer.target,
    )
    signature = UOp(Ops.LINEAR, src=tuple(trace.parameters.values()))
    parts = sink, signature, UOp(Ops.SOURCE, arg=source), UOp(Ops.BINARY, arg=binary)
    return UOp(Ops.PROGRAM, src=parts, arg=info)


def _with_read_only(source: str, slots: list[int]) -> str:
    """So that the compiler may load from these parameters ahead of any store, and through the read-only cache."""
    for slot in slots:
        source = source.replace(f"uint* data{slot}_", f"const uint* __restrict__ data{slot}_", 1)
    return source
