"""How each encoding lies on the device: what the host writes, and what a kernel makes of it.

A matrix is a sequence of runs, row after row. It is kept as planes, each with one part of every run, so that the
threads of a warp, which take consecutive runs, read consecutive words. It takes as many bytes as in its checkpoint.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.checkpoint.encodings.ggml import PackedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BlockFields
from shardctl.shared.checkpoint.encodings.mlx_affine import Affine, AffineRows
from shardctl.shared.models.dtypes import Dtype
from shardctl.worker.engines.tinygrad import language as k
from shardctl.worker.engines.tinygrad.kernels.products.levels import EvenLevels, TableLevels
from shardctl.worker.engines.tinygrad.kernels.products.runs import FloatRun, QuantisedRun, Run, floats_in
from shardctl.worker.engines.tinygrad.language import Value

QUANTISED_RUN = 32  # columns

# The formats that the kernels read.
DeviceFormat = Dtype | Affine | PackedGgml
# Rows on the host: their floats alone, or what the encoding's `read_packed` gives.
HostRows = Sequence[NDArray[Any]]


class Plane(NamedTuple):
    """A sequence of entries, each of so many bits, for so many runs. Entries of less than a word share one."""

    bits: int
    runs: int = 1


class Layout(ABC):
    """One encoding on the device."""

    run_columns: int
    planes: list[Plane]
    has_integer_product = False  # whether its runs have a `dot`

    @abstractmethod
    def pack(self, rows: HostRows) -> list[NDArray[Any]]:
        """The entries of each plane, in order. One of less than a byte has a byte to itself here."""

    @abstractmethod
    def unpack(self, entries: list[Value]) -> Run:
        """From the run's entries in all planes. One of several words is there as those."""


class _Floats(Layout):
    def __init__(self, dtype: Dtype) -> None:
        self._dtype = dtype
        self.run_columns = 4 if dtype == "f32" else 8
        self.planes = [Plane(128)]

    def pack(self, rows: HostRows) -> list[NDArray[Any]]:
        return [_narrowed(_in_whole_runs(rows[0], self.run_columns), self._dtype)]

    def unpack(self, entries: list[Value]) -> Run:
        return FloatRun(self._dtype, entries)


class _Quantised(Layout):
    """Planes of levels, of up to four words for a run, and then planes of factors."""

    run_columns = QUANTISED_RUN
    has_integer_product = True

    def __init__(self, levels: EvenLevels | TableLevels, factors: list[Plane]) -> None:
        self._levels = levels
        self.planes = [*(Plane(32 * min(levels.bits - first, 4)) for first in range(0, levels.bits, 4)), *factors]

    def _level_planes(self, levels: NDArray[np.uint8]) -> list[NDArray[Any]]:
        words = self._levels.pack(np.ascontiguousarray(levels).reshape(-1, QUANTISED_RUN))
        return [words[:, first : first + 4] for first in range(0, self._levels.bits, 4)]

    def unpack(self, entries: list[Value]) -> Run:
        levels = self._levels
        scales, offsets = self._factors(entries[levels.bits :])
        if offsets:  # they are for level 0, and a byte of 0 is the middle level
            offsets = [offset + scale * (1 << levels.bits - 1) for scale, offset in zip(scales, offsets, strict=True)]
        return QuantisedRun(levels.quads(entries[: levels.bits]), levels.unit, scales, offsets)

    @abstractmethod
    def _factors(self, entries: list[Value]) -> tuple[list[Value], list[Value] | None]:
        """The run's scales, and any offsets."""


class _Affine(_Quantised):
    """Each scale is followed by its bias. A run has several pairs if a cut has left groups of less than 32."""

    def __init__(self, format: Affine) -> None:
        self._format = format
        self._pairs = max(QUANTISED_RUN // format.group, 1)
        self.has_integer_product = self._pairs == 1
        bits = self._pairs * (64 if format.scales == "f32" else 32)
        super().__init__(EvenLevels(format.bits), [Plane(bits, max(format.group // QUANTISED_RUN, 1))])

    def pack(self, rows: HostRows) -> list[NDArray[Any]]:
        affine = AffineRows(*rows)
        factors = np.stack([_in_whole_runs(each, self._pairs) for each in (affine.scales, affine.biases)], axis=-1)
        levels = _in_whole_runs(affine.levels(self._format.bits), QUANTISED_RUN)
        return [*self._level_planes(levels), _narrowed(factors, self._format.scales)]

    def _factors(self, entries: list[Value]) -> tuple[list[Value], list[Value]]:
        factors = [factor for word in entries for factor in floats_in(word, self._format.scales)]
        return factors[::2], factors[1::2]


class _Ggml(_Quantised):
    """A type with one float16 scale for a block. `ggml_blocks.py` says what the fields of each type stand for."""

    scale_bits = 16
    sub_planes: tuple[Plane, ...] = ()  # of the factors that each run has for itself

    def __init__(self, format: PackedGgml) -> None:
        self._format = format
        values = format.block_type.values
        is_even = values == tuple(range(values[0], values[0] + len(values)))
        levels = EvenLevels(len(values).bit_length() - 1) if is_even else TableLevels(values)
        super().__init__(levels, [Plane(self.scale_bits, format.piece_columns // QUANTISED_RUN), *self.sub_planes])

    def pack(self, rows: HostRows) -> list[NDArray[Any]]:
        fields = self._format.fields(*rows)
        return [*self._level_planes(fields.levels), *self._factor_planes(fields)]

    def _factor_planes(self, fields: BlockFields) -> list[NDArray[Any]]:
        return [fields.scales] if fields.sub_scales is None else [fields.scales, fields.sub_scales]

    def _factors(self, entries: list[Value]) -> tuple[list[Value], list[Value] | None]:
        return [k.unpack_halves(entries[0])[0]], None


class _Mxfp4(_Ggml):
    scale_bits = 8

    def _factors(self, entries: list[Value]) -> tuple[list[Value], None]:
        """The scale is a float32's exponent, and the values are doubled. The exponent 0 gives 0, in place of 6e-39."""
        return [(entries[0] << 23).bitcast(k.FLOAT) * 0.5], None


class _WithMins(_Ggml):
    """A run's sub-scale and sub-min have 6 bits each: a byte and a nibble together."""

    scale_bits = 32
    sub_planes = Plane(8), Plane(4)

    def _factor_planes(self, fields: BlockFields) -> list[NDArray[Any]]:
        assert fields.sub_scales is not None and fields.sub_mins is not None and fields.min_scales is not None
        scales, mins = fields.sub_scales.view(np.uint8), fields.sub_mins.view(np.uint8)
        return [np.stack([fields.scales, fields.min_scales], axis=-1), scales | mins << 6, mins >> 2]

    def _factors(self, entries: list[Value]) -> tuple[list[Value], list[Value]]:
        both, byte, nibble = entries
        scale, min_scale = k.unpack_halves(both)
        return [scale * (byte & 63).cast(k.FLOAT)], [-min_scale * (byte >> 6 | nibble << 2).cast(k.FLOAT)]


class _Q6K(_Ggml):
    """Each half of a run has a signed byte as its sub-scale."""

    sub_planes = (Plane(16),)

    def _factors(self, entries: list[Value]) -> tuple[list[Value], None]:
        scale = k.unpack_halves(entries[0])[0]
        return [scale * ((entries[1] << shift).bitcast(k.INT) >> 24).cast(k.FLOAT) for shift in (24, 16)], None


class _Iq4Xs(_Ggml):
    """A run's sub-scale has 6 bits, and counts from -32."""

    sub_planes = Plane(4), Plane(2)

    def _factor_planes(self, fields: BlockFields) -> list[NDArray[Any]]:
        assert fields.sub_scales is not None
        unsigned = (fields.sub_scales + 32).astype(np.uint8)
        return [fields.scales, unsigned & 15, unsigned >> 4]

    def _factors(self, entries: list[Value]) -> tuple[list[Value], None]:
        scale, low, high = entries
        return [k.unpack_halves(scale)[0] * ((low | high << 4).bitcast(k.INT) - 32).cast(k.FLOAT)], None


_GGML_LAYOUTS: dict[str, type[_Ggml]] = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL"), _Ggml),
    **dict.fromkeys(("Q4_K", "Q5_K"), _WithMins),
    "Q6_K": _Q6K,
    "IQ4_XS": _Iq4Xs,
    "MXFP4": _Mxfp4,
}


@cache
def layout_of(format: DeviceFormat) -> Layout:
    if isinstance(format, PackedGgml):
        return _GGML_LAYOUTS[format.name](format)
    return _Affine(format) if isinstance(format, Affine) else _Floats(format)


def _in_whole_runs(rows: NDArray[Any], run: int) -> NDArray[Any]:
    """Each row is filled up with zeros."""
    missing = -rows.shape[1] % run
    return np.pad(rows, ((0, 0), (0, missing))) if missing else rows


def _narrowed(values: NDArray[Any], dtype: Dtype) -> NDArray[Any]:
    if dtype == "f16":
        return values.astype(np.float16, copy=False)
    floats = np.ascontiguousarray(values, np.float32)
    if dtype != "bf16":
        return floats
    bits = floats.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # to the nearest, and ties to even
