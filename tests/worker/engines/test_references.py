"""Every engine gives what transformers does, for every family, spelling and format."""

import json

import numpy as np
import pytest

from tests.checkpoints import VARIANTS, make_variant, with_a_vision_tower
from tests.engines import ENGINES
from tests.exhaustive import exhaustive, matrix
from tests.models import (
    CHECKPOINTS,
    FAMILIES,
    REFERENCE,
    SMOL,
    TINY,
    TOLERANCE,
    allowed_cuts,
    describe,
    smol_cases,
    tiny_case,
)
from tests.worker.engines.pipeline import Pipeline, follow, some_tokens

ROUNDED_TOLERANCE = 0.3
CONVERTED = sorted(folder.name for folder in (REFERENCE / "mlx").iterdir())


def worst(engine, model, case, cuts=()):
    with Pipeline(model, cuts, engine=engine) as pipeline:
        return np.max(follow(pipeline, case))


@matrix("is_split", [True, False], ids=["at every cut", "whole"])
@pytest.mark.parametrize("family", CHECKPOINTS)
def test_each_family(engine, family, is_split):
    model = describe(REFERENCE / "tiny" / family, "f32")
    assert worst(engine, model, tiny_case(family), allowed_cuts(model) if is_split else ()) < TOLERANCE


@matrix("family", FAMILIES, quick=["llama"])
def test_each_family_as_it_is_published(engine, family):
    tolerance = TOLERANCE if engine == "cpu" else ROUNDED_TOLERANCE
    assert worst(engine, describe(REFERENCE / "tiny" / family, "auto"), tiny_case(family), (1,)) < tolerance


@pytest.mark.parametrize("dtype", ["f16", "q8"])
def test_another_dtype(engine, dtype):
    tolerance = TOLERANCE if (engine, dtype) == ("cpu", "f16") else ROUNDED_TOLERANCE
    assert worst(engine, describe(TINY, dtype), tiny_case(), (2,)) < tolerance


def test_four_bits_are_the_same_model_roughly(engine):
    """Random weights have nothing to spare, so single logprobs move far. Wrong weights would correlate near 0."""
    with Pipeline(describe(TINY, "q4"), engine=engine) as rounded, Pipeline(describe(TINY, "f32")) as exact:
        logits = [pipeline.feed(0, some_tokens(16)).ravel() for pipeline in (rounded, exact)]
    assert 0.75 < np.corrcoef(*logits)[0, 1] < 0.999


@pytest.mark.parametrize("name", VARIANTS)
def test_other_spellings_and_scalings(engine, name, tmp_path):
    case = VARIANTS[name]
    assert worst(engine, describe(make_variant(name, tmp_path / name), "f32", case["context"]), case, (2,)) < TOLERANCE


@pytest.mark.parametrize("engine", ENGINES, indirect=True)
def test_the_text_model_of_a_checkpoint_in_several_files(engine, tmp_path):
    model = describe(with_a_vision_tower(tmp_path / "gemma"), "f32")
    assert worst(engine, model, tiny_case("gemma3_text"), (2,)) < TOLERANCE


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", ROUNDED_TOLERANCE), ("f32", TOLERANCE)])
@matrix("name", CONVERTED, quick=["llama-4bit"])
def test_checkpoints_from_the_mlx_converter(engine, name, dtype, tolerance):
    folder = REFERENCE / "mlx" / name
    model = describe(folder, dtype)
    assert model.dtype == ("f32" if dtype == "f32" else f"mlx{name.removesuffix('bit')[-1]}")
    assert worst(engine, model, json.loads((folder / "expected.json").read_text()), (2,)) < tolerance


@exhaustive
def test_a_real_model():
    with Pipeline(describe(SMOL, "bf16", 2048, 2048), threads=2) as pipeline:
        assert np.max(follow(pipeline, *smol_cases())) < TOLERANCE


@exhaustive
def test_a_real_model_in_8_bits_matches_on_average():
    with Pipeline(describe(SMOL, "q8", 2048, 2048), (11,), threads=2) as pipeline:
        errors, _ = follow(pipeline, *smol_cases())
    assert np.mean(errors) < TOLERANCE
