"""What threads need to work together: atomic int64 operations, locks, and calls through an address."""

from llvmlite import ir

from shardctl.worker.engines.cpu.simd.intrinsics import I8, I32, I64, VOID, Builder, IrPointer, Value, call, intrinsic
from shardctl.worker.engines.cpu.simd.target import NEON, X86

_ORDER = "seq_cst"
_RAW_POINTER = I8.as_pointer()


@intrinsic
def integers_at(b: Builder, address: Value) -> IrPointer:
    return IrPointer(b.inttoptr(address, _RAW_POINTER), "int64")


@intrinsic
def atomic_read(b: Builder, pointer: IrPointer) -> Value:
    return b.load_atomic(pointer.typed(b, I64), _ORDER, align=8)


@intrinsic
def atomic_swap(b: Builder, pointer: IrPointer, value: Value) -> Value:
    """Return what the integer held before."""
    return b.atomic_rmw("xchg", pointer.typed(b, I64), value, _ORDER)


@intrinsic
def atomic_add(b: Builder, pointer: IrPointer, value: Value) -> Value:
    """Return what the integer holds afterwards."""
    return b.add(b.atomic_rmw("add", pointer.typed(b, I64), value, _ORDER), value)


@intrinsic
def atomic_replace(b: Builder, pointer: IrPointer, expected: Value, value: Value) -> Value:
    """Write only if the integer holds `expected`, and return whether it did."""
    return b.extract_value(b.cmpxchg(pointer.typed(b, I64), expected, value, _ORDER), 1)


@intrinsic
def pause(b: Builder) -> None:
    """Idle for some tens of cycles."""
    if X86:
        call(b, "llvm.x86.sse2.pause", VOID)
    elif NEON:
        call(b, "llvm.aarch64.isb", VOID, I32(15))


# CPython's own locks exist on every system, need no GIL, and may be released by any thread.
@intrinsic
def acquire(b: Builder, lock: Value) -> None:
    call(b, "PyThread_acquire_lock", I32, b.inttoptr(lock, _RAW_POINTER), I32(1))


@intrinsic
def release(b: Builder, lock: Value) -> None:
    call(b, "PyThread_release_lock", VOID, b.inttoptr(lock, _RAW_POINTER))


@intrinsic
def call_task(b: Builder, task: Value, job: Value, chunk: Value, thread: Value) -> None:
    kind = ir.FunctionType(VOID, [_RAW_POINTER, I64, I64])
    b.call(b.inttoptr(task, kind.as_pointer()), [b.inttoptr(job, _RAW_POINTER), chunk, thread])
