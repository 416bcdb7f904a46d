"""The header of a safetensors file: where each tensor lies. The library's own reader hides the offsets."""

import math
from collections.abc import Callable

import msgspec
from msgspec import Struct

from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import Dtype

FLOAT_DTYPES: dict[str, Dtype] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U32": 4}
_MAX_HEADER_BYTES = 100_000_000


class TensorInfo(Struct, frozen=True):
    """`start` and `end` are byte offsets in `file`; `dtype` is as the file spells it."""

    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class _Entry(Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_header(file: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, TensorInfo]:
    """List the tensors of a file of `size` bytes, given `read(start, end)`."""
    data_start = 8 + int.from_bytes(read(0, 8), "little") if size >= 8 else 0
    if not 8 < data_start <= min(size, _MAX_HEADER_BYTES):
        raise ModelError(f"{file} is cut off or is not a safetensors file. Download it again.")
    try:
        raw = msgspec.json.decode(read(8, data_start), type=dict[str, msgspec.Raw])
        entries = {name: msgspec.json.decode(v, type=_Entry) for name, v in raw.items() if name != "__metadata__"}
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{file} has a corrupt header ({error}). Download it again.") from None
    tensors = {}
    for name, entry in entries.items():
        start, end = (data_start + offset for offset in entry.data_offsets)
        if end > size:
            raise ModelError(f"{file} is cut off: {name} ends at byte {end:,} of {size:,}. Download it again.")
        item = _ITEM_BYTES.get(entry.dtype)
        if not data_start <= start <= end or (item and end - start != item * math.prod(entry.shape)):
            raise ModelError(f"{file} has a corrupt header: the size of {name} does not match its shape.")
        tensors[name] = TensorInfo(file, entry.dtype, entry.shape, start, end)
    return tensors
