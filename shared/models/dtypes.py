"""The dtypes that `--dtype` converts a model's weights to."""

from typing import Literal, TypeGuard

Dtype = Literal["f32", "f16", "bf16", "q8", "q4"]

# Each engine lays out q8 and q4 in its own way, within half a bit for each weight for the scales.
BYTES_PER_WEIGHT: dict[Dtype, float] = {"f32": 4, "f16": 2, "bf16": 2, "q8": 34 / 32, "q4": 18 / 32}


def is_dtype(name: str) -> TypeGuard[Dtype]:
    """Whether it is one of these, and not the name under which packed weights are served as stored, such as `mlx4`."""
    return name in BYTES_PER_WEIGHT
