"""The header of a GGUF file: its metadata, and the list of its tensors."""

import math
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shardctl.shared.checkpoint.repository import Repository
from shardctl.shared.checkpoint.tensors import TensorInfo, find_overlap
from shardctl.shared.errors import ModelError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32

# The types of values: `struct`'s letter for each number, and then the two that are no numbers.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")

# Each is many times what any model needs. The largest vocabularies take 16 MB, in 1.3 million values.
_MAX_HEADER_BYTES = 128 << 20
_MAX_VALUES = 8_000_000
_MAX_KEYS = 65_536
_MAX_TENSORS = 262_144
_MAX_NESTING = 4
_MAX_AXES = 4
_MAX_LENGTH = 1 << 40  # of an axis

_FIRST_READ_BYTES = 8 << 10


class Header(NamedTuple):
    """All of a GGUF file but its weights."""

    metadata: dict[str, Any]  # numbers, strings, and lists of those
    tensors: dict[str, TensorInfo]  # with ggml's names of types, and shapes in weights, outermost axis first


def header_of(repository: Repository, file: str) -> Header:
    def read(start: int, end: int) -> bytes:
        return b"".join(repository.stream(file, start, end))

    return read_header(file, repository.files[file], read)


def read_header(file: str, size: int, read: Callable[[int, int], bytes]) -> Header:
    """Parse a file of `size` bytes, given `read(start, end)`. The `gguf` package's reader is slow, and only local."""
    cursor = _Cursor(file, size, read)
    _check_format(cursor)
    tensor_count = cursor.count("tensors", _MAX_TENSORS)
    key_count = cursor.count("keys", _MAX_KEYS)
    metadata = _by_name(cursor, key_count, lambda: cursor.value(cursor.number("I")))
    entries = _by_name(cursor, tensor_count, partial(_read_entry, cursor))

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.corrupt(f"its alignment is {alignment!r:.40}")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {name: _locate(cursor, name, entry, data_start) for name, entry in entries.items()}
    if overlap := find_overlap(tensors):
        raise cursor.corrupt(f"{overlap[0]:.80} and {overlap[1]:.80} overlap")
    return Header(metadata, tensors)


class _Cursor:
    """A position in a header, which is fetched as far as it is read. Its length is stated nowhere."""

    def __init__(self, file: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.file = file
        self.size = size
        self.position = 0
        self._read = read
        self._buffer = bytearray()  # the start of the file
        self._values_left = _MAX_VALUES

    def corrupt(self, cause: str) -> ModelError:
        return ModelError(f"{self.file} has a corrupt header: {cause}. Download it again.")

    def take(self, length: int) -> bytearray:
        start = self.position
        self.position += length
        self._fetch_to(self.position)
        return self._buffer[start : self.position]

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def numbers(self, letter: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{letter}", self.take(count * struct.calcsize(f"<{letter}"))))

    def count(self, what: str, most: int) -> int:
        count: int = self.number("Q")
        if count > most:
            raise self.corrupt(f"it claims {count:,} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        """One loop without calls, since nearly all of a header is its vocabulary.

        Each string that is left takes at least the bytes of its length, so those can be fetched at once.
        """
        buffer = self._buffer
        at = self.position
        strings = []
        for left in range(count, 0, -1):
            start = at + _LENGTH.size
            if start > len(buffer):
                self._fetch_to(at + left * _LENGTH.size)
            at = start + _LENGTH.unpack_from(buffer, at)[0]
            if at > len(buffer):
                self._fetch_to(at + (left - 1) * _LENGTH.size)
            strings.append(buffer[start:at].decode(errors="replace"))
        self.position = at
        return strings

    def value(self, kind: int, depth: int = 0) -> Any:
        return self._values(kind, 1, depth)[0]

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], count)
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        raise self.corrupt(f"it has a value of the unknown type {kind}")

    def _array(self, depth: int) -> list[Any]:
        if depth > _MAX_NESTING:
            raise self.corrupt(f"it nests arrays more than {_MAX_NESTING} deep")
        kind = self.number("I")
        # An array costs far more to parse than a number or a string does.
        cost = 100 if kind == _ARRAY else 1
        count = self.count("values in an array", self._values_left // cost)
        self._values_left -= count * cost
        return self._values(kind, count, depth)

    def _fetch_to(self, end: int) -> None:
        """It reads ahead by a half, so that requests are few, and few weights come with them."""
        held = len(self._buffer)
        if end <= held:
            return
        if end > _MAX_HEADER_BYTES:
            raise self.corrupt(f"it claims to be at least {end:,} bytes long")
        if end > self.size:
            raise ModelError(f"{self.file} is cut off: it ends within its header. Download it again.")
        self._buffer += self._read(held, min(max(end, held + held // 2, held + _FIRST_READ_BYTES), self.size))


def _check_format(cursor: _Cursor) -> None:
    file = cursor.file
    start = cursor.take(min(len(_MAGIC), cursor.size))
    if not _MAGIC.startswith(start):
        raise ModelError(f"{file} is not a GGUF file: it begins with {bytes(start)!r}. Download it again.")
    stated = cursor.take(4)
    if int.from_bytes(stated, "big") in _VERSIONS:
        raise ModelError(f"{file} is a big-endian GGUF file, which is not supported. Use the little-endian one.")
    if (version := int.from_bytes(stated, "little")) not in _VERSIONS:
        raise ModelError(f"{file} has version {version} of the GGUF format. shardctl reads versions 2 and 3.")


def _by_name(cursor: _Cursor, count: int, read_item: Callable[[], Any]) -> dict[str, Any]:
    items = {}
    for _ in range(count):
        [name] = cursor.strings(1)
        if name in items:
            raise cursor.corrupt(f"it has {name!r:.80} twice")
        items[name] = read_item()
    return items


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    ggml_type: int
    offset: int  # from the start of the weights


def _read_entry(cursor: _Cursor) -> _Entry:
    axes = cursor.number("I")
    if axes > _MAX_AXES:
        raise cursor.corrupt(f"it claims a tensor with {axes:,} axes")
    innermost_first = cursor.numbers("Q", axes) or [1]
    return _Entry(tuple(reversed(innermost_first)), ggml_type=cursor.number("I"), offset=cursor.number("Q"))


def _locate(cursor: _Cursor, name: str, entry: _Entry, data_start: int) -> TensorInfo:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # slow to import, and safetensors do not need it

    file = cursor.file
    if entry.ggml_type not in GGML_QUANT_SIZES:
        raise ModelError(
            f"{file} stores {name:.80} in ggml's type number {entry.ggml_type}, which is unknown. Use a file in "
            "another quantisation, such as Q4_K_M."
        )
    ggml_type = GGMLQuantizationType(entry.ggml_type)
    block_columns, block_bytes = GGML_QUANT_SIZES[ggml_type]
    weights = math.prod(entry.shape)
    if max(weights, entry.offset, *entry.shape) > _MAX_LENGTH:
        raise cursor.corrupt(f"it claims that {name:.80} has the shape {entry.shape}, at byte {entry.offset:,}")
    if entry.shape[-1] % block_columns:
        raise cursor.corrupt(f"the rows of {name:.80} are no whole blocks of {ggml_type.name}")
    start = data_start + entry.offset
    end = start + weights // block_columns * block_bytes
    if end > cursor.size:
        raise ModelError(f"{file} is cut off: {name:.80} ends at byte {end:,} of {cursor.size:,}. Download it again.")
    return TensorInfo(file=file, dtype=ggml_type.name, shape=entry.shape, start=start, end=end)
