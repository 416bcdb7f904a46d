"""Each family's tiles and ids, against transformers'."""

import hashlib
import random

import numpy as np
import pytest
import transformers

from shardctl import InvalidRequestError
from shardctl.broker.pictures.families import TILINGS
from shardctl.broker.pictures.tiling import Size
from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.tower import Tower
from tests.broker.pictures.reading import open_reader, prepare
from tests.drawings import pattern
from tests.gguf_pairs import write_pair
from tests.pictures import PICTURE_CHECKPOINTS, PICTURE_FAMILIES, SMOL_VLM, picture_case, smol_vlm_cases

IDEFICS3 = Tower("idefics3", patch=4, merge=2, max_rows=9)
GEMMA4 = Tower("gemma4", patch=4, merge=3, max_rows=70)
QWEN3_5 = Tower("qwen3_5", patch=4, merge=2, max_rows=120)
GRID = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 24}}
PROCESSORS = [
    ("Idefics3", IDEFICS3, GRID),
    ("Idefics3", IDEFICS3, GRID | {"size": {"longest_edge": 61}, "resample": 2}),
    ("Idefics3", IDEFICS3, GRID | {"size": {"longest_edge": 24}}),
    ("Idefics3", IDEFICS3, GRID | {"do_image_splitting": False}),
    ("Idefics3", IDEFICS3, GRID | {"do_resize": False}),
    ("Gemma3", Tower("gemma3", patch=4, merge=2, max_rows=9), {"size": {"height": 24, "width": 24}}),
    ("Gemma4", GEMMA4, {"patch_size": 4, "max_soft_tokens": 70}),
    ("Qwen2VL", QWEN3_5, {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 7700}}),
    ("Qwen2VL", QWEN3_5, {"patch_size": 4, "min_pixels": 64, "max_pixels": 7680}),
]


def tiling_of(tower, settings):
    return TILINGS[tower.kind].read(Config(settings), Config({"image_size": 24}), tower)


@pytest.mark.parametrize("name", PICTURE_CHECKPOINTS)
def test_a_chat_gives_the_ids_tiles_and_positions_of_transformers_also_when_it_is_resumed(name):
    case = picture_case(name)
    for prompt in (case.messages, case.prompt_ids):
        prepared = prepare(open_reader(case.folder), prompt, case.pictures)
        assert prepared.prompt == case.prompt_ids
        expected = [(tile.start, len(tile.rows), tile.tile) for tile in case.tiles]
        assert [(placed.start, placed.rows, placed.tile) for placed in prepared.tiles] == expected
        assert prepared.rope_positions == (b"" if case.rope_positions is None else case.rope_positions.tobytes())


@pytest.mark.parametrize("name", PICTURE_FAMILIES)
def test_so_does_a_gguf_model_but_only_with_its_mmproj(tmp_path, name):
    case = picture_case(name)
    file = write_pair(tmp_path, name)
    prepared = prepare(open_reader(file), case.messages, case.pictures)
    assert prepared.prompt == case.prompt_ids
    assert [placed.tile for placed in prepared.tiles] == [expected.tile for expected in case.tiles]
    with pytest.raises(InvalidRequestError, match=r"cannot see pictures.*give that file with --mmproj"):
        prepare(open_reader(file, mmproj="off"), case.messages, case.pictures)


def test_so_does_the_real_smol_vlm():
    for case in smol_vlm_cases():
        prepared = prepare(open_reader(SMOL_VLM), case["messages"], case["pictures"])
        assert prepared.prompt == case["prompt_ids"]
        assert [hashlib.sha256(placed.tile.pixels).hexdigest() for placed in prepared.tiles] == case["tile_hashes"]


@pytest.mark.parametrize(("name", "tower", "settings"), PROCESSORS)
def test_pictures_of_any_shape_are_cut_as_transformers_cuts_them(name, tower, settings):
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**settings)
    tiling = tiling_of(tower, settings)
    expected = []
    processor.rescale = lambda image, *_, **__: expected.append(image.transpose(1, 2, 0)) or image
    draw = random.Random(0).randint
    for size in [(1, 1), (24, 24), (100, 1), (2, 190), *((draw(1, 200), draw(2, 200)) for _ in range(25))]:
        expected.clear()
        processor(pattern(*size), do_normalize=False)
        tiles = tiling.cut(pattern(*size))
        assert [tile.size for tile in tiles] == tiling.tile_sizes(Size(*size))
        assert all(np.array_equal(tile, pixels) for tile, pixels in zip(tiles, expected, strict=True)), size


@pytest.mark.parametrize("tower", [QWEN3_5, GEMMA4])
@pytest.mark.parametrize("settings", [{}, {"size": {"shortest_edge": 4096, "longest_edge": 2**24}}])
def test_no_tile_has_more_rows_than_the_tower_takes(tower, settings):
    for size in [(8160, 6144), (100_000, 1), (3, 50_000), (1, 1), (300, 2), (89, 89)]:
        [tile] = tiling_of(tower, settings).tile_sizes(Size(*size))
        assert 1 <= tower.rows(tile.height, tile.width) <= tower.max_rows
