"""ggml's types and gpt-oss's MXFP4, against the `gguf` package and the definition of E2M1."""

import gguf
import numpy as np
import pytest

from shardctl import ModelError
from shardctl.shared.checkpoint.encodings import find_encoding
from shardctl.shared.checkpoint.encodings.ggml import PackedGgml, WidenedGgml
from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES, float_scales
from shardctl.shared.checkpoint.tensors import StoredTensor, TensorInfo
from tests.ggml import dequantised, random_blocks


def stored(folder, name, dtype, shape, content):
    (folder / name).write_bytes(content.tobytes())
    return StoredTensor(name, folder / name, 0, TensorInfo(name, dtype, shape, 0, content.nbytes))


def encoding_of(shape, *tensors, method=None):
    kind = find_encoding(tensors[0].info.dtype, {"quant_method": method})
    return kind.of_tensor(tensors[0].name, shape, {tensor.name: tensor.info for tensor in tensors}.get)


def test_every_quantised_type_that_the_gguf_package_reads_has_an_encoding():
    readable = {kind.name for kind in gguf.quants._type_traits} - {"BF16"}
    assert readable == {*PackedGgml.stored_types, *WidenedGgml.stored_types}


@pytest.mark.parametrize("name", [*PackedGgml.stored_types, *WidenedGgml.stored_types])
def test_any_rows_and_columns_decode_as_in_the_gguf_package(tmp_path, name):
    blocks = random_blocks(name, 6, 768)
    tensor = stored(tmp_path, "w", name, (2, 3, 768), blocks)
    encoding = encoding_of((2, 3, 768), tensor)
    expected = dequantised(name, blocks)
    assert np.array_equal(encoding.decode([tensor], 1, 5), expected[1:5])
    assert np.array_equal(encoding.decode_columns([tensor], 2, 9, range(300, 520)), expected[2:, 300:520])
    assert encoding_of((3, 2, 768), tensor) is None
    assert encoding_of((2, 3, 768), stored(tmp_path, "w", name, (2, 3, 768), blocks[1:])) is None


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_fields_of_packed_blocks_give_their_weights(tmp_path, name):
    blocks = random_blocks(name, 6, 768)
    encoding = PackedGgml(name)
    (rows,) = encoding.read_packed([stored(tmp_path, "w", name, (6, 768), blocks)], 1, 4, range(256, 768), encoding)
    fields = encoding.block_type.fields(rows)

    def each_column(factors):
        return np.repeat(factors, encoding.block_columns // factors.shape[-1], axis=-1)

    weights = float_scales(fields.scales)
    if fields.sub_scales is not None:
        weights = weights * each_column(fields.sub_scales)
    weights = weights * np.float32(encoding.block_type.values)[fields.levels]
    if fields.sub_mins is not None:
        weights -= float_scales(fields.min_scales) * each_column(fields.sub_mins)
    assert np.array_equal(weights.reshape(3, -1), dequantised(name, blocks)[1:4, 256:])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_scale_that_is_not_finite_is_refused(tmp_path, name):
    encoding = PackedGgml(name)
    tensor = stored(tmp_path, "w", name, (1, encoding.block_columns), np.full(encoding.block_bytes, 255, np.uint8))
    with pytest.raises(ModelError, match="The tensor w holds a value that is not finite"):
        encoding.read_packed([tensor], 0, 1, range(encoding.block_columns), encoding)


def test_mxfp4_in_safetensors_becomes_ggmls(tmp_path):
    random = np.random.default_rng(0)
    pairs = random.integers(0, 256, (2, 3, 4, 16), np.uint8)
    exponents = random.integers(120, 130, (2, 3, 4), np.uint8)
    tensors = [
        stored(tmp_path, "w_blocks", "U8", pairs.shape, pairs),
        stored(tmp_path, "w_scales", "U8", exponents.shape, exponents),
    ]
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = np.concatenate([sizes, -sizes])[np.stack([pairs & 15, pairs >> 4], axis=-1)].reshape(2, 3, 4, 32)
    expected = (values * 2.0 ** (exponents[..., None] - 127.0)).reshape(6, 128)

    encoding = encoding_of((2, 3, 128), *tensors, method="mxfp4")
    assert encoding.default_format == PackedGgml("MXFP4")
    assert np.array_equal(encoding.decode(tensors, 2, 9), expected[2:])
    (rows,) = encoding.read_packed(tensors, 1, 5, range(32, 96), encoding.default_format)
    assert np.array_equal(dequantised("MXFP4", rows), expected[1:5, 32:96])
    assert encoding_of((2, 3, 96), *tensors, method="mxfp4") is None
