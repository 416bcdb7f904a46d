"""8-bit floats with a scale for each block, as Qwen and DeepSeek publish them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.base import Encoding, FindTensor, finite
from shardctl.shared.checkpoint.encodings.floats import FLOAT_DTYPES, read_floats
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import Config, unsupported
from shardctl.shared.models.dtypes import Dtype

# What follows a tensor's name in that of its scales. Both multiply, whatever they are called.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
# Types of a scale that is only an exponent, which `scale_fmt` calls ue8m0.
_EXPONENT_TYPES = ("F8_E8M0", "U8")


def _e4m3_values() -> NDArray[np.float32]:
    """By byte: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. It has no infinities, and two NaNs."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    magnitudes = np.where(exponents, (1 + mantissas / 8) * 2.0 ** (exponents - 7), mantissas / 8 * 2.0**-6)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


_E4M3 = _e4m3_values()


@dataclass(frozen=True)
class Fp8(Encoding):
    """A byte for each weight, times the scale of its block. The last blocks of a row or column may be short."""

    block: tuple[int, int] | None  # rows and columns; None where the config names none and no tensor has been seen
    scale_suffix: str = _SCALE_SUFFIXES[0]

    stored_types = ("F8_E4M3",)
    quant_method = "fp8"

    @classmethod
    def announced(cls, stored_type: str, quantisation: Mapping[str, Any]) -> Self:
        """Activations are never rounded to 8 bits, so their scheme does not matter."""
        settings = Config(quantisation)
        settings.require_value("fmt", "e4m3")
        if settings.get("scale_fmt", "float") not in ("float", "ue8m0"):
            raise unsupported("scale_fmt", quantisation["scale_fmt"])
        block = settings.optional("weight_block_size", tuple[int, int])
        if block and min(block) < 1:
            raise unsupported("weight_block_size", list(block))
        return cls(block)

    def of_tensor(self, name: str, shape: tuple[int, ...], find: FindTensor) -> Self | None:
        """Without blocks in the config, there is a scale for each matrix or for each row."""
        if find(name).shape != shape or len(shape) < 2:
            return None
        suffix = _scale_suffix(name, find)
        scales = find(name + suffix)
        if scales.dtype not in (*FLOAT_DTYPES, *_EXPONENT_TYPES):
            raise ModelError(f"The scales of {name} are stored as {scales.dtype}, which is not supported.")
        *copies, rows, columns = shape
        if math.prod(scales.shape) == math.prod(copies):
            return replace(self, block=(rows, columns), scale_suffix=suffix)
        block = self.block or (1, columns)
        grid = (*copies, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        if scales.shape != grid:
            raise ModelError(
                f"{name}{suffix} has the shape {scales.shape}, but blocks of {block[0]} by {block[1]} call for {grid}."
            )
        return replace(self, block=block, scale_suffix=suffix)

    @property
    def block_columns(self) -> int:
        return 1

    @property
    def block_bytes(self) -> int:
        """Its scales add a few parts in ten thousand."""
        return 1

    @property
    def default_format(self) -> Dtype:
        """That of the modules which are left unconverted, and what transformers widens it to."""
        return "bf16"

    def tensor_names(self, name: str) -> tuple[str, ...]:
        return name, name + self.scale_suffix

    def decode(self, tensors: Sequence[StoredTensor], start: int, end: int) -> NDArray[np.float32]:
        assert self.block
        weights, scales = tensors
        *_, rows, columns = weights.info.shape
        block_rows, block_columns = self.block
        values = _E4M3[weights.row_bytes(start, end)]
        # In a tensor of experts, the blocks begin anew with each.
        copies, own_rows = np.divmod(np.arange(start, start + len(values)), rows)
        scale_rows = copies * math.ceil(rows / block_rows) + own_rows // block_rows
        factors = _read_scales(scales, int(scale_rows[0]), int(scale_rows[-1]) + 1)
        values *= np.repeat(factors, block_columns, axis=1)[scale_rows - scale_rows[0], :columns]
        return finite(weights.name, values)


def _scale_suffix(name: str, find: FindTensor) -> str:
    """The usual one, unless the checkpoint has the other."""
    usual, other = _SCALE_SUFFIXES
    try:
        find(name + other)
    except ModelError:
        return usual
    return other


def _read_scales(scales: StoredTensor, start: int, end: int) -> NDArray[np.float32]:
    if scales.info.dtype in FLOAT_DTYPES:
        return read_floats(scales, start, end)
    exponents = scales.row_bytes(start, end).astype(np.int32) - 127
    with np.errstate(over="ignore"):
        return finite(scales.name, np.ldexp(np.float32(1), exponents))
