import re

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shardctl.broker.core.planner import Candidate, explain_shortfall, place
from shardctl.shared.architecture import Architecture, Rope
from shardctl.shared.model import Model, ShardSpec, Source

GB = 10**9
LLAMA_8B = Architecture("llama", 32, 4096, 32, 8, 128, 14336, 128_256, 8192, 1e-5, Rope(5e5), False)
MODEL = Model(Source("m", "v"), LLAMA_8B, "bf16", 8192, 16_384)


def workers(**gigabytes):
    return tuple(Candidate(name, int(size * GB)) for name, size in gigabytes.items())


def layers(plan):
    return {name: (spec.start, spec.end) for name, spec in plan.items()}


def test_layers_follow_memory_and_the_head_counts_half():
    assert layers(place(MODEL, workers(a=48, b=16), 2)) == {"a": (0, 25), "b": (25, 32)}
    assert layers(place(MODEL, workers(a=32, b=32), 2)) == {"a": (0, 17), "b": (17, 32)}


def test_the_number_of_stages_bends_to_need_and_supply():
    assert list(place(MODEL, workers(a=8, b=32), 1)) == ["b"]
    assert len(place(MODEL, workers(a=8, b=8, c=8, d=8), 1)) == 3
    assert len(place(MODEL, workers(a=32, b=32), 5)) == 2
    assert list(place(MODEL, workers(a=32, tiny=0.01), 2)) == ["a"]
    assert place(MODEL, (), 1) is None


def test_the_fewest_weights_move():
    def holder(name, start, end):
        return Candidate(name, 32 * GB, ShardSpec(MODEL, start, end))

    assert layers(place(MODEL, (holder("a", 5, 32), holder("z", 0, 5)), 2)) == {"z": (0, 5), "a": (5, 32)}
    assert list(place(MODEL, (holder("a", 22, 32), *workers(new=64), holder("z", 0, 11)), 3)) == ["z", "new", "a"]
    assert list(place(MODEL, (holder("a", 22, 32), *workers(new=64), holder("z", 0, 11)), 2)) == ["z", "a"]


def test_a_shortfall_has_the_numbers_and_options_that_do_fit():
    team = workers(a=17.5)
    assert ShardSpec(MODEL, 0, 32).weight_bytes < team[0].memory_bytes
    assert place(MODEL, team, 1) is None
    message = explain_shortfall(MODEL, team)
    assert "16.1 GB of bf16 weights, 2.42 GB of KV cache" in message
    assert "its one worker has 17.5 GB" in message
    assert "--dtype q8" in message
    context = int(re.search(r"--context (\d+)", message)[1])
    assert place(replace(MODEL, context=context, kv_tokens=2 * context), team, 1)
    assert "--" not in explain_shortfall(MODEL, workers(a=1))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.integers(0, 24 * GB), max_size=6), st.integers(1, 6))
def test_a_plan_covers_every_layer_once_within_memory(memories, stages):
    team = tuple(Candidate(str(index), memory) for index, memory in enumerate(memories))
    plan = place(MODEL, team, stages)
    if plan is None:
        assert sum(memory for memory in memories if memory > 2 * GB) < 19 * GB + len(memories) * GB
        return
    assert [layer for spec in plan.values() for layer in range(spec.start, spec.end)] == list(range(32))
    assert all(spec.start < spec.end and spec.memory_bytes <= memories[int(name)] for name, spec in plan.items())
