"""What the CPU that Numba compiles for can do. An instruction that it lacks would kill the process."""

import llvmlite.binding as llvm
from numba.core import codegen, config

CPU: str = config.CPU_NAME or llvm.get_host_cpu_name()
_flags: str = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

X86: bool = llvm.get_process_triple().startswith("x86_64")
NEON: bool = llvm.get_process_triple().startswith(("aarch64", "arm64"))

AVX2 = X86 and "avx2" in FEATURES
AVX512 = X86 and "avx512bw" in FEATURES
VNNI = X86 and ("avx512vnni" if AVX512 else "avxvnni") in FEATURES
# LLVM lists no features on macOS, but every Apple CPU has this one.
NEON_DOT = NEON and ("dotprod" in FEATURES or CPU.startswith("apple-m"))
CONVERTS_HALVES = NEON or "f16c" in FEATURES

if AVX512:
    REGISTER_BITS = 512
elif AVX2:
    REGISTER_BITS = 256
else:
    REGISTER_BITS = 128

# The rows of a matrix product whose sums are kept in registers at once.
TILE_HEIGHT = 8 if AVX512 else 4
# Whether there are registers for the sums of two such tiles.
TILES_PAIR_UP = AVX512


def describe() -> str:
    used = {"AVX-512": AVX512, "AVX2": AVX2 and not AVX512, "VNNI": VNNI, "NEON": NEON, "dot product": NEON_DOT}
    names = [name for name, is_used in used.items() if is_used]
    return f"{CPU} with {' and '.join(names) or 'portable vectors'}"
