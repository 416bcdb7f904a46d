"""An NVIDIA card that is simulated on the processor, behind the driver's calls that tinygrad makes.

The engine runs on it unchanged, as the device `CUDA`: its own CUDA C, with groups, warps and tensor cores, in CUDA
graphs. Only `intrinsics.cuh` is swapped for `kernel.h`. It tells nothing of speed.

It is stricter than a card. New memory and shared memory hold NaN, an access beyond a buffer's end stops the process,
and a misaligned access or a barrier that not all threads reach is a launch failure.
"""

from tests.simulated_gpu.driver import DEVICE, Card, plug_in

__all__ = ["DEVICE", "Card", "plug_in"]
