"""The list of instructions that a kernel's function leaves behind as it runs."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from tinygrad import UOp, dtypes
from tinygrad.dtype import AddrSpace, DType
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import Ops

from shardctl.worker.engines.tinygrad.language.device_features import Features

_current: ContextVar["Trace"] = ContextVar("trace")


class Trace:
    """One kernel while it is built. Its `UOp`s go to the renderer as they are, past tinygrad's optimiser."""

    def __init__(self, renderer: Renderer, features: Features) -> None:
        self.renderer = renderer
        self.features = features
        self.groups = 1
        self.threads = 1  # in a group
        self.thread: UOp | None = None  # a thread's number in its group, if there are several
        self.parameters: dict[UOp, UOp] = {}  # by the device's buffer, in the order of their first use
        self.written: set[UOp] = set()  # those of the buffers that the kernel stores to
        self.conditions: list[UOp] = []  # of the `when` blocks that are open
        self.exchange: UOp | None = None  # shared memory through which lanes swap values, on a device with no shuffle
        self.until_the_end = ExitStack()  # of the blocks that only the kernel's end closes
        self._arrays: list[UOp] = []  # shared or in registers; OpenCL and LLVM want them declared first
        self._body: list[UOp] = []
        self._scopes: list[dict[Hashable, UOp]] = [{}]  # what each open block has computed already

    @property
    def uops(self) -> list[UOp]:
        uops = [*self.parameters.values(), *self._arrays, *self._body]
        sizes = dict.fromkeys(uop.src[0] for uop in uops if uop.op in (Ops.PARAM, Ops.BUFFER))
        return [*sizes, *uops]

    @property
    def length(self) -> int:
        """It grows with each instruction, and so can name one."""
        return len(self._body)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self.until_the_end:
                yield
        finally:
            _current.reset(token)

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._scopes.append({})
        yield
        self._scopes.pop()

    def emit(self, op: Ops, *sources: UOp, dtype: DType | None = None, arg: Hashable = None) -> UOp:
        """Add an instruction. The tag keeps it apart from equal ones, which tinygrad would take for the same."""
        uop = UOp(op, dtype, sources, arg, tag=self.length)
        self._body.append(uop)
        return uop

    def compute(self, op: Ops, *sources: UOp, dtype: DType | None = None, arg: Hashable = None) -> UOp:
        """Add an instruction that depends on its sources alone, unless its result is at hand."""
        key = op, sources, repr(arg), dtype  # 0.0 and -0.0 are equal, but not the same
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        uop = self._scopes[-1][key] = self.emit(op, *sources, dtype=dtype, arg=arg)
        return uop

    def parameter(self, buffer: UOp) -> UOp:
        """Its size is left out, so that buffers of any size share the compiled code."""
        if buffer not in self.parameters:
            self.parameters[buffer] = UOp.placeholder((1,), dtypes.uint32, slot=len(self.parameters))
        return self.parameters[buffer]

    def shared(self, words: int) -> UOp:
        return self._declare(dtypes.uint32, words, AddrSpace.LOCAL)

    def registers(self, dtype: DType, size: int) -> UOp:
        return self._declare(dtype, size, AddrSpace.REG)

    def _declare(self, dtype: DType, size: int, space: AddrSpace) -> UOp:
        self._arrays.append(UOp.placeholder((size,), dtype, len(self._arrays), space))
        return self._arrays[-1]


def current() -> Trace:
    return _current.get()


def features() -> Features:
    """Of the device that the kernel is being built for."""
    return current().features
