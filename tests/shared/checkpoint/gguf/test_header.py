"""GGUF headers: a sound one is read exactly, and any other gives sound tensors or one clear error."""

import math
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardctl.shared.checkpoint.gguf.header import read_header
from shardctl.shared.errors import ModelError
from tests.damage import damaged

FILE = "model.gguf"
STRING, ARRAY = 8, 9
# ggml's number, and the weights and bytes of a block.
TYPES = {"F32": (0, 1, 4), "F16": (1, 1, 2), "Q8_0": (8, 32, 34), "Q4_K": (12, 256, 144), "BF16": (30, 1, 2)}


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def array(kind, count, content=b""):
    return struct.pack("<IQ", kind, count) + content


def key(name, kind, content):
    return string(name) + struct.pack("<I", kind) + content


def tensor(name, shape, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)


def file_of(keys=(), tensors=(), size=256, version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment + size)


def read(content, requests=None):
    def read_range(start, end):
        assert 0 <= start < end <= len(content)
        if requests is not None:
            requests.append(end - start)
        return content[start:end]

    return read_header(FILE, len(content), read_range)


def numbers(kind, letter, strategy):
    return kind, strategy.map(lambda number: (number, struct.pack(f"<{letter}", number)))


names = st.text("ab.0é", min_size=1, max_size=4)
# For each type: its number, and pairs of a value and its bytes.
SCALARS = [
    *(numbers(kind, letter, st.integers(0, 255)) for kind, letter in {0: "B", 2: "H", 4: "I", 10: "Q"}.items()),
    *(numbers(kind, letter, st.integers(-128, 127)) for kind, letter in {1: "b", 3: "h", 5: "i", 11: "q"}.items()),
    numbers(6, "f", st.floats(width=32, allow_nan=False)),
    numbers(12, "d", st.floats(allow_nan=False)),
    numbers(7, "?", st.booleans()),
    (STRING, st.text("a 🦙", max_size=5).map(lambda text: (text, string(text)))),
]


def arrays_of(kind, items):
    def joined(pairs):
        return [value for value, _ in pairs], array(kind, len(pairs), b"".join(content for _, content in pairs))

    return ARRAY, st.lists(items, max_size=3).map(joined)


LISTS = [arrays_of(*each) for each in SCALARS]
KINDS = [*SCALARS, *LISTS, *(arrays_of(*each) for each in LISTS[-2:])]


@st.composite
def files(draw):
    """A sound file, with its metadata and the type, shape and bytes of each tensor."""
    alignment = draw(st.sampled_from([1, 8, 32, 64]))
    metadata, keys = {}, []
    if alignment != 32:
        metadata["general.alignment"] = alignment
        keys.append(key("general.alignment", 4, struct.pack("<I", alignment)))
    for name in draw(st.lists(names, max_size=4, unique=True)):
        kind, values = draw(st.sampled_from(KINDS))
        metadata[name], content = draw(values)
        keys.append(key(name, kind, content))
    tensors, entries, data = {}, [], b""
    for name in draw(st.lists(names, max_size=3, unique=True)):
        dtype = draw(st.sampled_from(list(TYPES)))
        number, block_columns, block_bytes = TYPES[dtype]
        *outer, blocks = draw(st.lists(st.integers(1, 2), min_size=1, max_size=4))
        shape = (*outer, blocks * block_columns)
        data += bytes(-len(data) % alignment)
        entries.append(tensor(name, shape, number, len(data)))
        tensors[name] = dtype, shape, bytes([len(entries)]) * (math.prod(outer) * blocks * block_bytes)
        data += tensors[name][2]
    return file_of(keys, entries, 0, draw(st.sampled_from([2, 3])), alignment) + data, metadata, tensors


def assert_sound_or_refused(content):
    try:
        tensors = read(content).tensors
    except ModelError as error:
        assert str(error).startswith(FILE)
        assert len(str(error)) < 400
        return
    spans = sorted((info.start, info.end) for info in tensors.values() if info.size)
    edges = [24, *(edge for span in spans for edge in span), len(content)]
    assert edges == sorted(edges)


@settings(max_examples=60)
@given(files())
def test_a_sound_header_is_read_exactly(file):
    content, metadata, tensors = file
    header = read(content)
    assert header.metadata == metadata
    assert {name: (t.dtype, t.shape, content[t.start : t.end]) for name, t in header.tensors.items()} == tensors


@settings(max_examples=150)
@given(files(), st.data())
def test_a_damaged_header_gives_sound_tensors_or_one_error(file, data):
    assert_sound_or_refused(data.draw(damaged(file[0][:200])) + file[0][200:])


def test_a_file_that_is_cut_anywhere_says_so():
    content = file_of([key("words", ARRAY, array(STRING, 2, string("one") + string("two")))], [tensor("t", (64,))])
    for size in range(len(content)):
        with pytest.raises(ModelError, match="is cut off"):
            read(content[:size])


def test_a_large_vocabulary_takes_few_requests_and_few_weights_with_it():
    words = [f"word {number}" for number in range(50_000)]
    content = file_of([key("words", ARRAY, array(STRING, len(words), b"".join(map(string, words))))], size=0)
    requests = []
    assert read(content + bytes(5_000_000), requests).metadata == {"words": words}
    assert len(requests) <= 6
    assert sum(requests) <= 1.5 * len(content)


NESTED = array(ARRAY, 1) * 5 + array(0, 0)
BAD_FILES = {
    "not a GGUF file: it begins with b'<htm'": b"<html>Not found</html>",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1 of": file_of(version=1),
    "version 4 of": file_of(version=4),
    "claims 1,152,921,504,606,846,976 tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0),
    "claims 4,294,967,296 keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 32),
    "claims to be at least 1,099,511,627,": file_of([key("k", STRING, struct.pack("<Q", 1 << 40))]),
    "claims 8,000,001 values": file_of([key("k", ARRAY, array(0, 8_000_001))]),
    "claims 100,000 values": file_of([key("k", ARRAY, array(ARRAY, 100_000))]),
    "nests arrays": file_of([key("k", ARRAY, NESTED)]),
    "unknown type 13": file_of([key("k", 13, b"")]),
    "'k' twice": file_of([key("k", 0, b"\0")] * 2),
    "alignment is 0": file_of([key("general.alignment", 0, b"\0")]),
    "alignment is 24": file_of([key("general.alignment", 0, b"\x18")]),
    "alignment is 'x'": file_of([key("general.alignment", STRING, string("x"))]),
    "5 axes": file_of(tensors=[tensor("t", (1,) * 5)]),
    r"t has the shape \(4294967296, 4294967296\)": file_of(tensors=[tensor("t", (1 << 32, 1 << 32))]),
    r"t has the shape \(0, ": file_of(tensors=[tensor("t", (0, 1 << 63))]),
    "t in ggml's type number 99, which is unknown": file_of(tensors=[tensor("t", (1,), 99)]),
    "no whole blocks of Q8_0": file_of(tensors=[tensor("t", (2, 16), 8)]),
    "a and b overlap": file_of(tensors=[tensor("a", (16,)), tensor("b", (16,), offset=32)]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_header_is_refused_with_its_cause(cause):
    with pytest.raises(ModelError, match=f"^{FILE} .*{cause}"):
        read(BAD_FILES[cause])
