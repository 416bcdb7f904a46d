"""Safetensors headers: a sound one is read exactly, and any other gives sound tensors or one clear error."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardctl.shared.checkpoint.safetensors import read_header
from shardctl.shared.errors import ModelError
from tests.damage import damaged

FILE = "model.safetensors"
TYPE_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "U32": 4, "F8_E4M3": 1}

names = st.text("ab.0é", min_size=1, max_size=4)
shapes = st.lists(st.integers(0, 4), max_size=3)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | names, lambda inner: st.lists(inner, max_size=3)
)


@st.composite
def headers(draw):
    """A sound header, and the size of its tensors."""
    kinds = draw(st.dictionaries(names, st.tuples(st.sampled_from(list(TYPE_BYTES)), shapes), min_size=1, max_size=4))
    header, start = {}, 0
    for name, (dtype, shape) in kinds.items():
        end = start + TYPE_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        start = end
    return header, start


def file_of(text, size):
    return len(text).to_bytes(8, "little") + text.encode() + bytes(size)


def read(content):
    def read_range(start, end):
        assert 0 <= start < end <= len(content)
        return content[start:end]

    return read_header(FILE, len(content), read_range)


def assert_sound_or_refused(content):
    try:
        tensors = read(content)
    except ModelError as error:
        assert str(error).startswith(FILE)
        return
    data_start = 8 + int.from_bytes(content[:8], "little")
    taken = [byte for info in tensors.values() for byte in range(info.start, info.end)]
    assert len(taken) == len(set(taken))
    for info in tensors.values():
        assert data_start <= info.start <= info.end <= len(content)
        assert all(length >= 0 for length in info.shape)
        if info.dtype in TYPE_BYTES:
            assert info.size == TYPE_BYTES[info.dtype] * math.prod(info.shape)


@settings(max_examples=30)
@given(headers())
def test_a_sound_header_is_read_exactly(sound):
    header, size = sound
    content = file_of(json.dumps({"__metadata__": {"format": "pt"}} | header), size)
    data_start = len(content) - size
    assert header == {
        name: {"dtype": t.dtype, "shape": list(t.shape), "data_offsets": [t.start - data_start, t.end - data_start]}
        for name, t in read(content).items()
    }


@given(headers(), st.data())
def test_damaged_bytes(sound, data):
    header, size = sound
    assert_sound_or_refused(data.draw(damaged(file_of(json.dumps(header), size))))


@given(headers(), st.sampled_from(["dtype", "shape", "data_offsets"]), json_values)
def test_any_value_in_any_field(sound, field, value):
    header, size = sound
    next(iter(header.values()))[field] = value
    assert_sound_or_refused(file_of(json.dumps(header), size))


@given(headers(), st.integers(-8, 8))
def test_a_tensor_that_is_moved(sound, shift):
    header, size = sound
    entry = next(iter(header.values()))
    entry["data_offsets"] = [offset + shift for offset in entry["data_offsets"]]
    assert_sound_or_refused(file_of(json.dumps(header), size))


@pytest.mark.parametrize(
    "text",
    [
        '{"a": {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]}}',
        '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}",
    ],
    ids=["negative lengths", "deep nesting"],
)
def test_a_corrupt_header_is_named(text):
    with pytest.raises(ModelError, match=f"{FILE} has a corrupt header"):
        read(file_of(text, 4))
