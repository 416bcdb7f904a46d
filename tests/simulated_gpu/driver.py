"""The calls of CUDA's driver that tinygrad makes, answered by a card that is not there."""

import ctypes
import itertools
import mmap
from collections import Counter
from functools import cache

DEVICE = "CUDA:0"

_OUT_OF_MEMORY = 2
_INVALID_VALUE = 1
_ERRORS = {1: b"invalid argument", 2: b"out of memory", 716: b"misaligned address", 719: b"unspecified launch failure"}
_MOST_SHARED_BYTES = 48 * 1024
_SPOILT_BYTES = 1 << 24  # larger buffers stay untouched, so that they take no memory
_libc = ctypes.CDLL(None)


class Card:
    """Its state, and a method for each of the driver's functions. Each returns CUDA's status."""

    def __init__(self):
        self.capability = 8, 6
        self.cuda_version = 12_040  # the driver's
        self.memory_bytes = 24 << 30
        self.computes = True  # if not, launches are only counted
        self.failure = 0  # once set, every call fails with it, as after a fault
        self.fails = lambda function: 0  # the status with which this one call fails
        self.counts = Counter()  # of graphs, kernels, uploads, downloads, waits, bytes_up, bytes_down and bytes_pinned
        self._mappings = {}  # by address, with the size of each on the card
        self._handles = {}
        self._numbers = itertools.count(1)

    @property
    def used_bytes(self):
        return sum(size for _, size in self._mappings.values())

    def cuGetErrorString(self, status, text):
        ctypes.cast(text, ctypes.POINTER(ctypes.c_char_p))[0] = _ERRORS.get(status, b"unknown error")

    def cuDriverGetVersion(self, version):
        version._obj.value = self.cuda_version

    def cuDeviceComputeCapability(self, major, minor, _):
        major._obj.value, minor._obj.value = self.capability

    def cuMemAlloc_v2(self, address, size):
        if self.used_bytes + size > self.memory_bytes:
            return _OUT_OF_MEMORY
        address._obj.value = self._map(size, on_card=size)
        return None

    def cuCtxSynchronize(self):
        self.counts.update(waits=1)

    def cuMemHostAlloc(self, address, size, _):
        self.counts.update(bytes_pinned=size)
        address._obj.value = self._map(size, on_card=0)

    def cuMemFree_v2(self, address):
        del self._mappings[address.value]

    cuMemFreeHost = cuMemFree_v2

    def cuMemcpyHtoDAsync_v2(self, target, source, size, _):
        self.counts.update(uploads=1, bytes_up=size)
        ctypes.memmove(target.value, source, size)

    def cuMemcpyDtoH_v2(self, target, source, size):
        self.counts.update(downloads=1, bytes_down=size)
        ctypes.memmove(target, source.value, size)

    def cuModuleLoadData(self, module, binary):
        self._name(module, binary)

    def cuModuleGetFunction(self, function, module, _):
        self._name(function, self._named(module))

    def cuLaunchKernel(self, function, groups, _, __, threads, *others):
        return self._launch(self._named(function), _pointers(others[-1]), groups, threads)

    def cuGraphCreate(self, graph, _):
        self._name(graph, [])

    def cuGraphAddKernelNode(self, node, graph, _, __, launch):
        launch = launch._obj
        self._name(node, None)
        kernel = self._named(launch.func), _pointers(launch.extra), launch.gridDimX, launch.blockDimX
        self._named(graph).append(kernel)

    def cuGraphInstantiate_v2(self, instance, graph, *_):
        self._name(instance, self._named(graph))

    def cuGraphLaunch(self, instance, _):
        self.counts.update(graphs=1)
        return next(filter(None, (self._launch(*node) for node in self._named(instance))), None)

    def _launch(self, binary, pointers, groups, threads):
        from tests.simulated_gpu import compiler

        self.counts.update(kernels=1)
        if not self.computes:
            return None
        launcher = compiler.threads()
        kernel = _loaded(binary)
        if kernel.shared_bytes() > _MOST_SHARED_BYTES or not groups:
            return _INVALID_VALUE
        return launcher.launch(kernel.entry, kernel.spoil_shared, pointers, groups, threads)

    def _map(self, size, on_card):
        """It ends where a page begins that may not be touched."""
        aligned = -(-size // 16) * 16
        usable = -(-aligned // mmap.PAGESIZE) * mmap.PAGESIZE
        mapping = mmap.mmap(-1, usable + mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        end = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + usable
        _libc.mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0)
        if size <= _SPOILT_BYTES and self.computes:
            ctypes.memset(end - aligned, 0xFF, aligned)
        self._mappings[end - aligned] = mapping, on_card
        return end - aligned

    def _name(self, handle, thing):
        number = next(self._numbers)
        self._handles[number] = thing
        ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = number

    def _named(self, handle):
        return self._handles[ctypes.cast(handle, ctypes.c_void_p).value]


@cache
def plug_in():
    """Give this process the card, for good."""
    from tinygrad.runtime.autogen import cuda
    from tinygrad.runtime.support import compiler_cuda

    from shardctl.worker.engines.tinygrad.nvidia import compiler
    from tests.simulated_gpu.compiler import ProcessorCompiler

    card = Card()

    def answer(name):
        def function(*arguments):
            if name not in ("cuGetErrorString", "cuDriverGetVersion") and (status := card.failure or card.fails(name)):
                return status
            return (getattr(card, name)(*arguments) if hasattr(card, name) else 0) or 0

        return function

    idle = "cuInit", "cuDeviceGet", "cuCtxCreate_v2", "cuCtxSetCurrent", "cuModuleUnload"
    idle += "cuDeviceCanAccessPeer", "cuGraphDestroy"
    for name in (*idle, "cuGraphExecDestroy", *(name for name in dir(card) if name.startswith("cu"))):
        setattr(cuda, name, answer(name))
    card.real_compiler = compiler.NvrtcCompiler
    compiler_cuda.NVRTCCompiler = compiler.NvrtcCompiler = ProcessorCompiler
    return card


@cache
def _loaded(binary):
    from tests.simulated_gpu import compiler

    return compiler.load(binary)


def _pointers(extra):
    """A copy of a launch's arguments, from the list in which CUDA takes their place and their size."""
    _, start, _, size = ctypes.cast(extra, ctypes.POINTER(ctypes.c_void_p))[:4]
    return ctypes.string_at(start, ctypes.c_size_t.from_address(size).value)
