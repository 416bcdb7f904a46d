"""Every engine that trains gives the loss and the gradients that PEFT does, for every dense attention family."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace

from shardctl.shared.models.training import TRAINING
from shardctl.worker.engines import support_of
from tests.engines import ENGINES, need
from tests.exhaustive import matrix, quick_among
from tests.models import REFERENCE, TINY, allowed_cuts, describe
from tests.reference.training_case import examples
from tests.worker.engines.training import TRAINING_SPEC, TrainingPipeline, relative_error

TOLERANCE = 1e-3
TRAINERS = [engine for engine in ENGINES if TRAINING in support_of(engine).blocks]
DENSE = sorted(path.stem for path in (REFERENCE / "gradients").iterdir())
EXAMPLES = examples()
MICRO_BATCHES = EXAMPLES[:2], EXAMPLES[2:3], EXAMPLES[3:]  # the second has no target at all


@pytest.fixture(params=quick_among(TRAINERS, ["cpu"]))
def engine(request):
    return need(request.param)


def tiny(family):
    return describe(REFERENCE / "tiny" / family, "f32")


def check(family, loss, gradients):
    expected = dict(np.load(REFERENCE / "gradients" / f"{family}.npz"))
    assert loss == pytest.approx(expected.pop("loss"), rel=TOLERANCE)
    assert gradients.keys() == expected.keys()
    errors = {name: relative_error(gradients[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@matrix("family", DENSE, quick=["llama", "gemma4_text"])
def test_a_whole_model(engine, family):
    with TrainingPipeline(tiny(family), engines=[engine]) as pipeline:
        check(family, pipeline.train(EXAMPLES), pipeline.gradients)


@pytest.mark.parametrize("family", DENSE)
def test_at_every_cut_with_several_micro_batches_in_flight(engine, family):
    model = tiny(family)
    with TrainingPipeline(model, allowed_cuts(model), [engine]) as pipeline:
        check(family, pipeline.train(*MICRO_BATCHES), pipeline.gradients)


@matrix("family", DENSE, quick=["llama"])
@matrix("engines", itertools.permutations(TRAINERS, 2), ids="-".join)
def test_stages_on_different_engines(engines, family):
    model = tiny(family)
    with TrainingPipeline(model, allowed_cuts(model), list(map(need, engines))) as pipeline:
        check(family, pipeline.train(*MICRO_BATCHES), pipeline.gradients)


def test_validation_gives_the_same_loss_and_no_gradient(engine):
    with TrainingPipeline(tiny("llama"), (2,), [engine]) as pipeline:
        loss, _ = pipeline.forward(EXAMPLES, is_training=False)
        assert not any(gradient.any() for gradient in pipeline.gradients.values())
        assert loss == pytest.approx(pipeline.train(EXAMPLES), rel=1e-5)


def test_some_modules_train_as_if_the_others_were_zero(engine):
    some = replace(TRAINING_SPEC, modules=("v_proj", "up_proj"))
    with (
        TrainingPipeline(tiny("llama"), (2,), [engine], some) as partial,
        TrainingPipeline(tiny("llama"), (), [engine]) as whole,
    ):
        for name in whole.values.keys() - partial.values.keys():
            whole.values[name].fill(0)
        assert partial.train(EXAMPLES) == pytest.approx(whole.train(EXAMPLES), rel=1e-5)
        assert len(partial.gradients) == 16
        for name, gradient in partial.gradients.items():
            assert relative_error(gradient, whole.gradients[name]) < TOLERANCE


def test_a_pass_pauses_in_every_layer(engine):
    pauses = []
    model = describe(TINY, "f32")
    with TrainingPipeline(model, (), [engine], pause=lambda: pauses.append(None)) as pipeline:
        pauses.clear()
        pipeline.train(EXAMPLES)
    assert len(pauses) >= 2 * model.architecture.layer_count
