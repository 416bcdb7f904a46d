"""The vision towers, against transformers and against themselves."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader, dequantize
from msgspec.structs import replace

from shardctl.shared.errors import ModelError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Tile
from shardctl.worker.engines.cpu.vision import load_tower
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.checkpoints import read_tensors, write_tensors
from tests.gguf_pairs import PAIRS, write_mmproj, write_model
from tests.models import describe
from tests.pictures import PICTURE_CHECKPOINTS, picture_case


def load(folder, threads=1, dtype="f32", on_progress=lambda _: None):
    model = describe(folder, dtype, context=512)
    checkpoint = Checkpoint(model.source, on_progress)
    model = replace(model, tower=checkpoint.manifest.tower())  # which raises where the broker only warns
    return closing(load_tower(ShardSpec(model, 0, 1), checkpoint, threads, on_progress))


def assert_matches_transformers(encoder, name):
    for expected in picture_case(name).tiles:
        rows = encoder.encode(expected.tile)
        assert rows.dtype == np.float32
        np.testing.assert_allclose(rows, expected.rows, atol=1e-4 * np.abs(expected.rows).max())


def rewritten(name, folder, change):
    """A copy of a tiny checkpoint, whose tensors `change` has edited."""
    shutil.copytree(picture_case(name).folder, folder)
    tensors = read_tensors(folder)
    change(tensors)
    write_tensors(folder, tensors)
    return folder


def ending_in(tensors, suffix):
    return next(name for name in tensors if name.endswith(suffix))


@pytest.mark.parametrize("name", PICTURE_CHECKPOINTS)
def test_the_rows_are_those_of_transformers(name):
    with load(picture_case(name).folder) as encoder:
        assert_matches_transformers(encoder, name)


@pytest.mark.parametrize("name", PICTURE_CHECKPOINTS)
def test_the_bits_depend_on_neither_threads_nor_dtype_nor_earlier_tiles(name):
    case = picture_case(name)
    with load(case.folder) as one, load(case.folder, threads=3, dtype="q4") as three:
        forwards = [one.encode(each.tile) for each in case.tiles]
        backwards = [three.encode(each.tile) for each in reversed(case.tiles)]
    assert all(map(np.array_equal, forwards, reversed(backwards)))


@pytest.mark.parametrize("name", PAIRS)
def test_an_mmproj_file_gives_them_too(tmp_path, name):
    write_mmproj(tmp_path / "mmproj.gguf", name, quantisation=GGMLQuantizationType.BF16)
    with load(write_model(tmp_path / "model.gguf", name)) as encoder:
        assert_matches_transformers(encoder, name)


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_a_quantised_file_gives_what_its_values_do_as_floats(tmp_path, name):
    packed, floats = tmp_path / "packed", tmp_path / "floats"
    packed.mkdir()
    floats.mkdir()
    write_mmproj(packed / "mmproj.gguf", name, quantisation=GGMLQuantizationType.Q8_0)
    stored = GGUFReader(packed / "mmproj.gguf").tensors
    values = {each.name: dequantize(each.data, each.tensor_type) for each in stored if each.tensor_type.name == "Q8_0"}
    write_mmproj(floats / "mmproj.gguf", name, tensors=values)
    tile = picture_case(name).tiles[0].tile
    with load(write_model(packed / "model.gguf", name)) as one, load(write_model(floats / "model.gguf", name)) as other:
        rows, expected = one.encode(tile), other.encode(tile)
    # Only the rounding to float16 lies between them.
    assert 0 < np.linalg.norm(rows - expected) < 0.002 * np.linalg.norm(expected)


def test_gemma3_loads_with_or_without_the_inner_level_in_its_names(tmp_path):
    def respell(tensors):
        short, long = "vision_tower.", "vision_tower.vision_model."
        old, new = (long, short) if any(long in name for name in tensors) else (short, long)
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    with load(rewritten("gemma3", tmp_path / "model", respell)) as encoder:
        assert_matches_transformers(encoder, "gemma3")


@pytest.mark.parametrize(
    ("name", "tensor"), [("idefics3", "patch_embedding.weight"), ("qwen3_5", "patch_embed.proj.weight")]
)
def test_a_convolution_may_have_its_channels_last_as_mlx_saves_it(tmp_path, name, tensor):
    def move_channels(tensors):
        dtype, shape, content = tensors[ending_in(tensors, tensor)]
        kernels = np.moveaxis(np.frombuffer(content, np.uint16).reshape(shape), 1, -1)
        tensors[ending_in(tensors, tensor)] = dtype, kernels.shape, kernels.tobytes()

    with load(rewritten(name, tmp_path / "model", move_channels)) as encoder:
        assert_matches_transformers(encoder, name)


@pytest.mark.parametrize("tensor", ["patch_embedding.weight", "layers.1.mlp.fc1.weight"])
def test_a_tensor_of_another_shape_is_named(tmp_path, tensor):
    def reshape(tensors):
        dtype, shape, content = tensors[ending_in(tensors, tensor)]
        tensors[ending_in(tensors, tensor)] = dtype, [shape[0] // 2, shape[1] * 2, *shape[2:]], content

    with pytest.raises(ModelError, match=f"{tensor} in .* has the shape"):
        load(rewritten("idefics3", tmp_path / "model", reshape))


def test_a_missing_tensor_is_named(tmp_path):
    folder = rewritten("gemma4", tmp_path / "model", lambda tensors: tensors.pop(ending_in(tensors, "input_max")))
    with pytest.raises(ModelError, match=r"has no tensor vision_tower\..*\.input_max"):
        load(folder)


@pytest.mark.parametrize(
    ("tile", "message"),
    [
        (Tile(32, 32, bytes(3071)), "came with 3071 bytes"),
        (Tile(7, 32, bytes(3 * 7 * 32)), "has 0 rows, not 1 to 16"),
        (Tile(32, 40, bytes(3 * 32 * 40)), "has 20 rows, not 1 to 16"),
    ],
)
def test_a_tile_that_does_not_fit_is_refused_and_does_no_harm(tile, message):
    with load(picture_case("idefics3").folder) as encoder:
        with pytest.raises(ValueError, match=message):
            encoder.encode(tile)
        assert_matches_transformers(encoder, "idefics3")


def test_only_the_tower_is_fetched_and_only_once(tmp_path, monkeypatch):
    fetched = []
    fetch = Checkpoint.fetch
    monkeypatch.setattr(Checkpoint, "fetch", lambda self, names: fetched.append(names) or fetch(self, names))
    folder = shutil.copytree(picture_case("qwen3_5").folder, tmp_path / "model")
    for _ in range(2):
        reports = []
        with load(folder, on_progress=reports.append):
            pass
        last_reports = {report.phase: report for report in reports}
        assert all(last_reports[phase].done == last_reports[phase].total > 0 for phase in ("loading", "compiling"))
    assert set(fetched[0]) == {name.removeprefix("model.") for name in read_tensors(folder) if "visual." in name}
    assert fetched[1] == []
