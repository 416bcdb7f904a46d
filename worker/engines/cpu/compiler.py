"""Turns Python functions into machine code, and keeps that code on disk."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import caching, ccallback, serialize
from numba.core.compiler import CompileResult

from shardctl.shared.atomic_write import atomic_write
from shardctl.shared.paths import cache_folder
from shardctl.worker.engines.cpu.simd.target import CPU, FEATURES

Function = TypeVar("Function", bound=Callable[..., Any])

# Python's error model would put a test for zero before every division.
_OPTIONS: dict[str, Any] = {"error_model": "numpy"}
INLINE_OPTIONS = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It runs without the GIL."""
    dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    dispatcher._cache = _DiskCache(function)
    return cast(Function, dispatcher)


def inline(function: Function) -> Function:
    """Compile a function into the kernels that call it. It may take and return vectors; Python cannot call it."""
    return cast(Function, numba.njit(**INLINE_OPTIONS)(function))


@cache
def compile_callback(function: Callable[..., None], *arguments: Any) -> Any:
    """Compile a function for these Numba types, to be called from other compiled code through its `address`."""
    callback: Any = ccallback.CFunc(function, (arguments, numba.types.void), locals={}, options=_OPTIONS)
    callback._cache = _DiskCache(function)
    callback.compile()
    return callback


@cache
def _build_name() -> str:
    """Numba's own cache misses an edit to a file that a kernel calls into, so name the build by every source."""
    toolchain = (CPU, sorted(FEATURES), numba.__version__, llvmlite.__version__, sys.version)
    digest = hashlib.sha256(repr(toolchain).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


class _DiskCache(caching.NullCache):  # type: ignore[misc]
    """Numba's cache of machine code, as one file for each signature.

    There is no index, so processes that compile at once have nothing to disagree on.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._build = _build_name()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            content = self._path(signature).read_bytes()
        except OSError:
            return None
        checksum = content[:32]
        payload = content[32:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        return CompileResult._rebuild(context, *serialize.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        payload = serialize.dumps(result._reduce())
        # A read-only or full disk only means compiling again next time.
        with suppress(OSError), atomic_write(self._path(signature)) as file:
            file.write(hashlib.sha256(payload).digest() + payload)

    def _path(self, signature: Any) -> Path:
        variant = hashlib.sha256(f"{self._function.__module__} {signature}".encode()).hexdigest()[:16]
        return cache_folder() / "kernels" / self._build / f"{self._function.__name__}-{variant}.bin"
