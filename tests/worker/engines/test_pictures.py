"""The language model's side of pictures. The rows of the tiles are those that transformers' towers gave."""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import replace

from shardctl.shared.protocol.steps import Span, TileRows
from shardctl.worker.core.shard import SampleTask, StepInputs
from shardctl.worker.engines.common.pictures import PictureInputs
from tests.engines import need
from tests.exhaustive import matrix
from tests.models import TINY, TOLERANCE, allowed_cuts, describe
from tests.pictures import PICTURE_CHECKPOINTS, picture_case
from tests.worker.engines.pipeline import Pipeline, log_softmax, some_tokens


class Prompt(NamedTuple):
    """A sequence, from which steps take pieces as the broker would."""

    ids: list[int]
    tiles: dict[int, np.ndarray]  # by their starts
    rope_positions: np.ndarray

    def tile_rows(self, start, end, first_row):
        for tile_start, rows in self.tiles.items():
            part = rows[max(start - tile_start, 0) : max(end - tile_start, 0)]
            if len(part):
                yield TileRows(first_row + max(tile_start - start, 0), len(part), part.tobytes())

    def edges(self, chunk, whole_tiles):
        edges = {*range(0, len(self.ids), chunk), len(self.ids)}
        for start, rows in self.tiles.items() if whole_tiles else ():
            edges -= {*range(start + 1, start + len(rows))}
        return sorted(edges)


def in_order(count, first=0):
    return np.arange(first, first + count, dtype=np.int32).repeat(3).reshape(-1, 3)


@cache
def seeing(name):
    return describe(picture_case(name).folder, "f32", context=512, kv_tokens=2048)


def answered(name):
    """The reference's prompt, followed by its answer."""
    case = picture_case(name)
    rope = in_order(len(case.prompt_ids)) if case.rope_positions is None else case.rope_positions
    rope = np.concatenate([rope, in_order(len(case.tokens), rope.max() + 1)])
    return Prompt(case.prompt_ids + case.tokens, {tile.start: tile.rows for tile in case.tiles}, rope)


def step(pipeline, pieces, logit_rows):
    """`pieces` has a prompt, a start and an end for each handle."""
    tile_rows, rope, plain = [], [], []
    for prompt, start, end in pieces.values():
        tile_rows += prompt.tile_rows(start, end, first_row=len(rope))
        rope += prompt.rope_positions[start:end].tolist()
        plain += in_order(end - start, start).tolist()
    tokens = {handle: prompt.ids[start:end] for handle, (prompt, start, end) in pieces.items()}
    return pipeline.step(tokens, logit_rows, PictureInputs(tile_rows, None if rope == plain else np.int32(rope)))


def logits_at(positions, pipeline, prompt, edges, handle=0):
    logits = []
    for start, end in pairwise(edges):
        rows = [position - start for position in positions if start <= position < end]
        logits += list(step(pipeline, {handle: (prompt, start, end)}, rows))
    return np.array(logits)


def follow(pipeline, name, chunk, handle=0):
    """The logits where the reference has them. The prompt goes in chunks, and the answer a token at a time."""
    case, prompt = picture_case(name), answered(name)
    edges = {*prompt.edges(chunk, seeing(name).tower.is_bidirectional), *range(len(case.prompt_ids), len(prompt.ids))}
    return logits_at(sorted(case.logits), pipeline, prompt, sorted(edges), handle)


def error_of(logits, name):
    expected = [row for _, row in sorted(picture_case(name).logits.items())]
    return np.abs(logits - expected).max()


ON_CPU = [("cpu", name) for name in PICTURE_CHECKPOINTS]
ON_MLX = [("mlx", name) for name in PICTURE_CHECKPOINTS]
# Each load compiles for seconds. These two have every feature but looking ahead, which a later test has.
ON_TINYGRAD = [("tinygrad", "qwen3_5"), ("tinygrad", "gemma4")]


@matrix(("engine", "name"), ON_CPU + ON_MLX + ON_TINYGRAD, quick=ON_CPU)
def test_each_family_gives_the_logits_of_transformers(engine, name):
    with Pipeline(seeing(name), cuts=(2,), engine=need(engine)) as pipeline:
        for handle, chunk in enumerate([180, 7]):
            assert error_of(follow(pipeline, name, chunk, handle), name) < TOLERANCE


@matrix(("engine", "name"), [("cpu", "gemma3"), ("cpu", "qwen3_5"), ("mlx", "qwen3_5")])
def test_ranks_give_them_too(engine, name):
    with Pipeline(seeing(name), ranks=2, engine=need(engine)) as pipeline:
        assert error_of(follow(pipeline, name, 50), name) < TOLERANCE


@pytest.mark.parametrize("name", PICTURE_CHECKPOINTS)
def test_on_cpu_no_split_chunk_thread_or_neighbour_changes_a_bit(name):
    model, prompt = seeing(name), answered(name)
    text = Prompt(some_tokens(200), {}, in_order(200))
    edges = prompt.edges(11, model.tower.is_bidirectional)
    with Pipeline(model) as plain, Pipeline(model, allowed_cuts(model), threads=2) as split:
        ends = [end - 1 for end in edges[1:]]
        expected = logits_at(ends, plain, prompt, prompt.edges(170, model.tower.is_bidirectional))
        expected_for_text = plain.feed(1, text.ids)
        for index, (start, end) in enumerate(pairwise(edges)):
            pieces = {1: (text, 3 * index, 3 * index + 3), 0: (prompt, start, end)}
            logits = step(split, pieces, [2, 2 + end - start])
            np.testing.assert_array_equal(logits, [expected_for_text[3 * index + 2], expected[index]])


@matrix(("engine", "name"), [("mlx", "gemma3"), ("tinygrad", "gemma4_bidirectional")], quick=[])
def test_a_tile_of_many_pages_is_as_on_cpu(engine, name):
    """On tinygrad it lies in four batches. Its placeholder is outside the vocabulary."""
    model = replace(seeing(name), tower=replace(seeing(name).tower, max_rows=200))
    rows = np.random.default_rng(0).standard_normal((200, model.architecture.hidden), np.float32)
    prompt = Prompt(some_tokens(70) + [100_000] * 200 + some_tokens(5), {70: rows}, in_order(275))
    logits = {}
    for each in ("cpu", need(engine)):
        with Pipeline(model, engine=each) as pipeline:
            step(pipeline, {0: (prompt, 0, 60)}, [])
            both = step(pipeline, {1: (prompt, 0, 20), 0: (prompt, 60, 274)}, range(0, 234, 4))
            short_tile = step(pipeline, {1: (prompt, 20, 80)}, range(40, 60))
            logits[each] = [*both, *short_tile, *step(pipeline, {0: (prompt, 274, 275)}, [0])]
    np.testing.assert_allclose(logits[engine], logits["cpu"], atol=TOLERANCE)


@matrix("engine", ["cpu", "mlx"])
def test_a_fork_in_the_middle_of_a_tile_goes_on_with_the_rest(engine):
    model = replace(seeing("gemma3"), context=63)  # too short for its windows to be given back
    prompt, tile = answered("gemma3"), picture_case("gemma3").tiles[0]
    middle, end = tile.start + 20, tile.start + len(tile.rows)
    with Pipeline(model, engine=need(engine)) as pipeline:
        expected = logits_at(range(middle, end), pipeline, prompt, [0, end])
        pipeline.each("fork", 1, 0, middle)
        logits = logits_at(range(middle, end), pipeline, prompt, [middle, end], handle=1)
    np.testing.assert_allclose(logits, expected, atol=0 if engine == "cpu" else 0.01)


def test_a_step_carries_its_pictures_to_the_forward_pass():
    case, prompt = picture_case("qwen3_5"), answered("qwen3_5")
    count = len(case.prompt_ids)
    inputs = StepInputs(
        spans=[Span(0, 0, count)],
        tokens=np.int32(case.prompt_ids),
        sample_tasks=[SampleTask(count - 1, count, given=case.tokens[0])],
        tile_rows=list(prompt.tile_rows(0, count, 0)),
        rope_positions=case.rope_positions,
    )
    with Pipeline(seeing("qwen3_5")) as pipeline:
        (sample,) = pipeline.shards[0].step(inputs).samples
        (logits,) = step(pipeline, {1: (prompt, 0, count)}, [count - 1])
    assert sample.logprob == pytest.approx(log_softmax(logits)[case.tokens[0]], abs=1e-4)


def blank(row, count, width=64):
    return TileRows(row, count, bytes(4 * width * count))


# Each is tried in a step with spans of 10 and 40 rows, and has the words that must name it.
MISUSE = {
    "in two spans": (PictureInputs([blank(8, 4)]), "4 rows from row 8 is not in one span"),
    "past the step": (PictureInputs([blank(50, 1)]), "from row 50 is not in one span"),
    "overlapping": (PictureInputs([blank(0, 4), blank(3, 4)]), "from row 3 .* out of order"),
    "too long": (PictureInputs([blank(10, 37)]), "may have 36 rows, not 37"),
    "too narrow": (PictureInputs([blank(0, 2, width=32)]), "needs 512 bytes, not 256"),
    "too few positions": (PictureInputs([], in_order(49)), r"rope positions of shape \(50, 3\), not \(49, 3\)"),
}


def test_misuse_is_named_and_changes_nothing(subtests):
    with Pipeline(seeing("gemma3")) as pipeline:
        for name, (pictures, words) in MISUSE.items():
            with subtests.test(name), pytest.raises(ValueError, match=words):
                pipeline.step({0: some_tokens(10), 1: some_tokens(40)}, [], pictures)
        assert pipeline.shards[0].lengths() == {}
    with Pipeline(describe(TINY, "f32")) as pipeline, pytest.raises(ValueError, match="the model takes none"):
        pipeline.step({0: [1]}, [], PictureInputs([blank(0, 1)]))
