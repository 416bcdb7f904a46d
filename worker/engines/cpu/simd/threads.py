"""What threads need to work together: atomic int64 cells, locks, and calls through an address."""

from llvmlite import ir

from shardctl.worker.engines.cpu.simd.intrinsics import I8, I32, I64, VOID, Address, Builder, Value, call, word
from shardctl.worker.engines.cpu.simd.target import NEON, X86

_ORDER = "seq_cst"
_RAW_POINTER = I8.as_pointer()


@word
def cells_at(b: Builder, address: Value) -> Address:
    return Address(b.inttoptr(address, _RAW_POINTER), "int64")


@word
def atomic_read(b: Builder, cell: Address) -> Value:
    return b.load_atomic(cell.typed(b, I64), _ORDER, align=8)


@word
def atomic_swap(b: Builder, cell: Address, value: Value) -> Value:
    """Return what the cell held before."""
    return b.atomic_rmw("xchg", cell.typed(b, I64), value, _ORDER)


@word
def atomic_add(b: Builder, cell: Address, value: Value) -> Value:
    """Return what the cell holds afterwards."""
    return b.add(b.atomic_rmw("add", cell.typed(b, I64), value, _ORDER), value)


@word
def atomic_replace(b: Builder, cell: Address, expected: Value, value: Value) -> Value:
    """Write only if the cell holds `expected`, and return whether it did."""
    return b.extract_value(b.cmpxchg(cell.typed(b, I64), expected, value, _ORDER), 1)


@word
def pause(b: Builder) -> None:
    """Idle for some tens of cycles."""
    if X86:
        call(b, "llvm.x86.sse2.pause", VOID)
    elif NEON:
        call(b, "llvm.aarch64.isb", VOID, I32(15))


# CPython's own locks exist on every system, need no GIL, and may be released by any thread.
@word
def acquire(b: Builder, lock: Value) -> None:
    call(b, "PyThread_acquire_lock", I32, b.inttoptr(lock, _RAW_POINTER), I32(1))


@word
def release(b: Builder, lock: Value) -> None:
    call(b, "PyThread_release_lock", VOID, b.inttoptr(lock, _RAW_POINTER))


@word
def call_task(b: Builder, task: Value, job: Value, chunk: Value, thread: Value) -> None:
    kind = ir.FunctionType(VOID, [_RAW_POINTER, I64, I64])
    b.call(b.inttoptr(task, kind.as_pointer()), [b.inttoptr(job, _RAW_POINTER), chunk, thread])
