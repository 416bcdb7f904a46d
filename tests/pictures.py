"""The checkpoints that see, and what transformers makes of them. `reference/make_pictures.py` writes the data."""

import json
from functools import cache
from typing import NamedTuple

import numpy as np

from shardctl.shared.protocol.steps import Tile
from tests import drawings
from tests.models import REFERENCE

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE_FAMILIES = ["idefics3", "gemma3", "qwen3_5", "gemma4"]
# `gemma4` is like E2B: per-layer embeddings, clipped linears, and causal pictures. The other is like 31B.
PICTURE_CHECKPOINTS = [*PICTURE_FAMILIES, "gemma4_bidirectional"]


class ExpectedTile(NamedTuple):
    start: int  # in the prompt
    tile: Tile
    rows: np.ndarray  # from the tower, as they enter the first layer


class PictureCase(NamedTuple):
    """A chat with two pictures, for a tiny checkpoint. It needs a context of 512."""

    folder: str
    messages: list
    pictures: tuple[bytes, ...]  # PNG files
    prompt_ids: list[int]
    tiles: list[ExpectedTile]
    rope_positions: np.ndarray | None  # three for each token of the prompt
    logits: dict[int, np.ndarray]  # by position: some in the prompt, and each one from which a token was drawn
    tokens: list[int]  # the greedy answer, which goes on past any end token
    logprobs: list[float]
    margins: list[float]  # as in `tiny_case`


@cache
def picture_case(name):
    folder = REFERENCE / "pictures" / name
    case = json.loads((folder / "expected.json").read_text())
    with np.load(folder / "expected.npz") as file:
        arrays = dict(file)
    tiles = []
    for index, start in enumerate(case["starts"]):
        pixels = arrays[f"pixels{index}"]
        tiles.append(ExpectedTile(start, Tile(*pixels.shape[:2], pixels.tobytes()), arrays[f"rows{index}"]))
    return PictureCase(
        folder=str(folder),
        pictures=tuple(drawings.file_of(drawings.pattern(*arguments)) for arguments in case["patterns"]),
        tiles=tiles,
        rope_positions=arrays.get("rope_positions"),
        logits=dict(zip(case["logit_positions"], arrays["logits"], strict=True)),
        **{key: case[key] for key in ("messages", "prompt_ids", "tokens", "logprobs", "margins")},
    )


@cache
def smol_vlm_cases():
    """Like `smol_cases`, with `messages`, `pictures` and the SHA-256 of each tile's pixels in `tile_hashes`.

    The first two have pictures of one size, with the fewest tiles that SmolVLM makes: 5. The third is 4:3, with 13,
    and its answer has near ties: see its `margins`.
    """
    cases = map(json.loads, (REFERENCE / "smolvlm-256m-instruct.jsonl").read_text().splitlines())
    return [case | {"pictures": (drawings.file_of(drawings.shape(*case["shape"])),)} for case in cases]
