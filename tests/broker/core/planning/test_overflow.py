"""A gaming PC: a card of 12 GB, and a processor with 64 GB beside it."""

import dataclasses

import pytest
from msgspec.structs import replace

from shardctl.broker.core.planning import contexts, planner
from shardctl.broker.core.planning.explain import report
from shardctl.broker.core.planning.plan import Machine, PlannedStage
from shardctl.shared.models.blocks import Experts
from shardctl.shared.models.spec import Model, ShardSpec, Source
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.engines import support_of
from tests.models import llama_shaped, with_layers

GB = 10**9
CARD = Machine("card", 11 * GB, Speeds(330e9, 20e12, 1e-4, 2e9), "tinygrad", support_of("tinygrad").limits)
PROCESSOR = Machine("cpu", 56 * GB, Speeds(60e9, 4e11, 1e-4, 2e9), "cpu", is_overflow=True)
OPTIONS = ServeOptions("m")


def model_of(*shape):
    return Model(Source("m", "v"), llama_shaped(*shape, 151_936, 32_768), "q4", 8192, 16_384)


DENSE_8B = model_of(36, 4096, 32, 8, 128, 12_288)
DENSE_32B = model_of(64, 5120, 64, 8, 128, 25_600)
_NARROW = model_of(48, 2048, 32, 4, 128, 6144)
_SPARSE_LAYER = replace(_NARROW.architecture.layers[0], feed_forward=Experts(count=128, active=8, width=768))
SPARSE_30B = with_layers(_NARROW, [_SPARSE_LAYER] * 48)


def names(placement):
    return [sorted(stage.group[0].name for stage in replica) for replica in placement]


def renamed(machine, name):
    return dataclasses.replace(machine, name=name)


@pytest.mark.parametrize("model", [DENSE_32B, SPARSE_30B], ids=["32B", "30B-A3B"])
@pytest.mark.parametrize("cards", [[CARD], [renamed(CARD, "a"), dataclasses.replace(CARD, memory_bytes=5 * GB)]])
def test_the_cards_are_filled_and_the_processor_has_the_rest(model, cards):
    assert 16 * GB < model.weight_bytes < 20 * GB
    (replica,) = planner.place(model, [PROCESSOR, *cards], OPTIONS)
    assert len(replica) == len(cards) + 1
    layer_bytes = ShardSpec(model, 1, 3).memory_bytes - ShardSpec(model, 1, 2).memory_bytes
    for stage in replica:
        (machine,), (spec,) = stage.group, stage.specs(model)
        if not machine.is_overflow:
            assert 0 <= machine.memory_bytes - spec.memory_bytes < layer_bytes
            assert spec.limits.step_tokens == 512


def test_nothing_is_on_the_processor_when_the_card_holds_it_all():
    machines = [PROCESSOR, CARD]
    placement = planner.place(DENSE_8B, machines, OPTIONS)
    assert names(placement) == [["card"]]
    assert planner.extend(DENSE_8B, machines, OPTIONS, placement) == ()
    assert "stands beside a GPU" in repr(report(DENSE_8B, machines, OPTIONS, placement, {}))
    by_itself = dataclasses.replace(PROCESSOR, is_overflow=False)
    assert names(planner.place(DENSE_8B, [by_itself, CARD], OPTIONS)) == [["card"], ["cpu"]]


def test_the_context_falls_back_before_layers_leave_the_card():
    choices = [replace(DENSE_8B, context=context, kv_tokens=2 * context) for context in (32_768, 16_384, 8192)]
    plan = contexts.longest(choices, OPTIONS, lambda model: planner.place(model, [PROCESSOR, CARD], OPTIONS))
    assert (plan.model.context, names(plan.placement)) == (16_384, [["card"]])


@pytest.mark.parametrize("options", [{"replicas": 2}, {"optimize": "throughput"}])
def test_the_processor_does_more_when_that_is_asked_for(options):
    placement = planner.place(DENSE_8B, [PROCESSOR, CARD], ServeOptions("m", **options))
    assert "cpu" in [name for replica in names(placement) for name in replica]


def test_the_processor_stands_in_for_a_lost_card_until_that_is_back():
    alone = planner.place(DENSE_8B, [PROCESSOR], OPTIONS)
    assert names(alone) == [["cpu"]]
    holder = dataclasses.replace(PROCESSOR, held=ShardSpec(DENSE_8B, 0, 36))
    best = planner.place(DENSE_8B, [holder, CARD], OPTIONS)
    assert names(best) == [["card"]]
    assert planner.is_nearer(OPTIONS, best, (*alone, (PlannedStage((CARD,), 0, 36),)))


def test_a_second_such_machine_adds_a_replica_with_its_card():
    large = replace(DENSE_32B, dtype="q8")
    first = planner.place(large, [CARD, PROCESSOR], OPTIONS)
    machines = [CARD, PROCESSOR, renamed(CARD, "card-2"), renamed(PROCESSOR, "cpu-2")]
    assert names(planner.extend(large, machines, OPTIONS, first)) == [["card-2", "cpu-2"]]
