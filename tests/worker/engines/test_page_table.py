"""A shard has room for whatever the broker's account allows."""

import random

import pytest

from shardctl.shared.models import bounded_state
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import Span
from shardctl.worker.engines.common.page_table import PAGE_TOKENS, PageTable
from tests.models import REFERENCE, describe


def table_of(family, context=256, kv_tokens=4096):
    model = describe(REFERENCE / "tiny" / family, "f32", context, kv_tokens)
    return PageTable(ShardSpec(model, 0, 4), lambda *_: None, lambda *_: None), model


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_a_full_budget_of_sequences_and_snapshots_fits(family, monkeypatch):
    monkeypatch.setattr(bounded_state, "_MAX_SMALL_STATES", 0)
    table, model = table_of(family)
    state, rng = model.bounded_state, random.Random(0)
    snapshots, fullest = {}, 0

    def charged(lengths):
        return sum(map(state.charge, [*lengths.values(), *(at for each in snapshots.values() for at in each)]))

    for handle in range(3000):
        members = [*rng.sample(list(snapshots), rng.randint(0, len(snapshots))), handle]
        spans = [Span(each, table.lengths.get(each, 0), rng.choice([1, 1, 2, 31, 33])) for each in members[:7]]
        after = table.lengths | {span.handle: span.start + span.count for span in spans}
        if charged(after) > state.budget or max(after.values()) > model.context:
            table.free(leaving := rng.choice(list(snapshots)))
            del snapshots[leaving]
            continue
        table.extend(spans)
        snapshots = {each: snapshots.get(each, set()) for each in after}
        chosen = spans[0].handle
        if rng.random() < 0.3 and charged(after) + state.charge(after[chosen]) <= state.budget:
            table.snapshot(chosen, after[chosen])
            snapshots[chosen].add(after[chosen])
        fullest = max(fullest, charged(after))
    assert fullest == state.budget


def test_a_sliding_layer_holds_only_its_window():
    table, _ = table_of("gpt_oss")
    for start in range(0, 250, 10):
        table.extend([Span(0, start, 10)])
    window = table.pages(0, 16)
    assert (window.first, len(window.pages)) == ((240 - 15) // PAGE_TOKENS, 1)
    assert len(table.pages(0).pages) == 8


def test_a_window_near_the_size_of_the_context_is_kept_whole_and_cut_anywhere():
    table, model = table_of("gpt_oss", context=63)
    assert not model.bounded_state.exists
    table.extend([Span(0, 0, 60)])
    table.fork(1, 0, 3)
    assert table.pages(1).pages == table.pages(0).pages[:1]


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_bounded_state_is_cut_only_at_snapshots(family):
    table, _ = table_of(family)
    table.extend([Span(0, 0, 10)])
    table.snapshot(0, 10)
    table.extend([Span(0, 10, 10)])
    with pytest.raises(ValueError, match="no snapshot at 15"):
        table.fork(1, 0, 15)
    with pytest.raises(ValueError, match="cannot take a snapshot at 15"):
        table.snapshot(0, 15)
    table.fork(1, 0, 20)
    table.free(0)
    table.snapshot(1, 20)
    table.truncate(1, 10)
    table.drop_snapshot(1, 10)
    with pytest.raises(ValueError, match="no snapshot at 10"):
        table.drop_snapshot(1, 10)
    assert table.lengths == {1: 10}
