"""The planner as a pure function: against examples, and against trying every placement."""

import cProfile
import dataclasses
import itertools
import re
from functools import cache
from random import Random

import pytest
from msgspec.structs import replace

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.explain import report
from shardctl.broker.core.planning.plan import Machine, PlannedStage
from shardctl.broker.core.planning.planner import extend, is_clearly_faster, place
from shardctl.shared.models.blocks import Experts, Mlp
from shardctl.shared.models.spec import Model, ShardSpec, Source
from shardctl.shared.models.support import Limits, Slicing
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.speeds import Speeds
from shardctl.worker.engines import support_of
from tests.exhaustive import matrix
from tests.models import llama_shaped, with_layers

GB = 10**9
MODEL = Model(Source("m", "v"), llama_shaped(32, 4096, 32, 8, 128, 14336, 128_256, 8192), "bf16", 8192, 16_384)
LAYER = MODEL.architecture.layers[0]
# Few enough layers to try every split. It takes 6.5 GB.
SHORT = with_layers(MODEL, [LAYER] * 8)
LIGHT = replace(LAYER, feed_forward=Mlp(2048))
# It takes more memory than a dense layer, and less time.
SPARSE = replace(LAYER, feed_forward=Experts(count=16, active=1, width=2048))
MIXED_LAYERS = [LAYER, LIGHT, LIGHT, SPARSE, SPARSE, LAYER, LIGHT, SPARSE]
SHAPES = {
    "equal": SHORT,
    "unequal": with_layers(MODEL, MIXED_LAYERS),
    "forbidden cuts": with_layers(MODEL, [LAYER] * 8, forbidden_cuts=(2, 6, 7)),
}
RANKABLE = {"engine": "cpu", "slicing": support_of("cpu").slicing}
SPEED = {"latency": costs.stream_speed, "throughput": costs.total_speed}


def machine(name, gigabytes=32, bandwidth=20, round_trip_ms=0.5, gigabits=1, **others):
    speeds = Speeds(bandwidth * 1e9, bandwidth * 5e9, round_trip_ms / 1e3, gigabits * 1e9 / 8)
    return Machine(name, int(gigabytes * GB), speeds, **RANKABLE | others)


def holder(name, start, end, **others):
    return machine(name, held=ShardSpec(MODEL, start, end), **others)


def layers(machines, model=MODEL, **order):
    """For each replica, the layers of each stage by the names of its ranks."""
    placement = place(model, machines, ServeOptions("m", **order))
    return [{"+".join(m.name for m in s.group): (s.start, s.end) for s in replica} for replica in placement]


def explain(machines, model=MODEL, **order):
    order = ServeOptions("m", **order)
    return report(model, machines, order, place(model, machines, order), {})


def random_machines(random, count):
    def speeds():
        delay, link = random.choice([0.05, 0.5, 2, 20]) / 1e3, random.choice([0.05, 1, 10]) * 1e9 / 8
        return Speeds(random.uniform(5, 400) * 1e9, random.uniform(10, 2000) * 1e9, delay, link)

    sizes = random.choices([0.3, 1, 2, 2.5, 3, 4, 5, 8], k=count)
    return [Machine(f"m{index}", int(size * GB), speeds(), **RANKABLE) for index, size in enumerate(sizes)]


def best_possible(model, machines, optimize):
    """Every order of every subset with every split, and for throughput every division into replicas too."""
    count, load = model.architecture.layer_count, costs.ONE_STREAM if optimize == "latency" else costs.BUSY

    @cache
    def seconds(member, start, end):
        fits = ShardSpec(model, start, end).memory_bytes <= member.memory_bytes
        is_allowed = fits and start not in model.architecture.forbidden_cuts
        return costs.stage_seconds(model, PlannedStage((member,), start, end), load) if is_allowed else float("inf")

    def speed(team, cuts):
        each = list(map(seconds, team, (0, *cuts), (*cuts, count)))
        return 1 / sum(each) if optimize == "latency" else load.rows / max(each)

    @cache
    def as_one_replica(team):
        splits = itertools.combinations(range(1, count), len(team) - 1)
        return max(itertools.starmap(speed, itertools.product(itertools.permutations(team), splits)))

    def best(left):
        speeds = [0.0]
        for team in (team for size in range(len(left)) for team in itertools.combinations(left, size + 1)):
            others = best([each for each in left if each not in team]) if optimize == "throughput" else 0
            speeds.append(as_one_replica(team) + others)
        return max(speeds)

    return best(machines)


@pytest.mark.parametrize("optimize", SPEED)
@matrix(("shape", "seeds"), [("equal", 100), ("unequal", 50), ("forbidden cuts", 50)])
def test_the_plan_is_within_two_percent_of_an_exhaustive_search(optimize, shape, seeds):
    model, stages = SHAPES[shape], set()
    for seed in range(seeds):
        machines = random_machines(Random(seed), 1 + seed % 5)
        placement = place(model, machines, ServeOptions("m", optimize=optimize))
        best = best_possible(model, machines, optimize)
        assert SPEED[optimize](model, placement) == pytest.approx(best, rel=0.02), f"seed {seed}"
        stages.update(map(len, placement))
    assert stages >= ({1, 2, 3, 4} if shape == "equal" else {1, 2, 3})


@matrix("options", [{}, {"optimize": "throughput"}, {"stages": 8}, {"tensor_parallel": 2}], ids=str)
def test_many_unequal_layers_fit_many_machines_and_are_cut_only_where_allowed(options):
    forbidden = (1, 2, 9, 30, 31)
    model = with_layers(MODEL, MIXED_LAYERS * 4, forbidden_cuts=forbidden)
    for seed in range(3):
        random = Random(seed)
        machines = [machine(f"m{n}", random.uniform(2, 3.5), random.uniform(10, 100)) for n in range(14)]
        placement = place(model, machines, ServeOptions("m", **options))
        assert placement
        for replica in placement:
            assert [layer for stage in replica for layer in range(stage.start, stage.end)] == list(range(32))
            assert not {stage.start for stage in replica} & {*forbidden}
            shards = [shard for stage in replica for shard in zip(stage.group, stage.specs(model), strict=True)]
            assert all(spec.memory_bytes <= member.memory_bytes for member, spec in shards)


def test_there_are_no_more_stages_than_allowed_cuts_give():
    model = with_layers(MODEL, [LAYER] * 8, forbidden_cuts=(1, 2, 4, 5, 6, 7))
    (replica,) = layers([machine(name) for name in "abc"], model, stages=3, replicas=1)
    assert list(replica.values()) == [(0, 3), (3, 8)]


def test_an_engine_with_larger_steps_needs_more_memory():
    usual = machine("a", ShardSpec(MODEL, 0, 32).memory_bytes / GB + 0.01)
    assert layers([usual]) == [{"a": (0, 32)}]
    assert layers([dataclasses.replace(usual, limits=Limits(step_tokens=2048))]) == []


@pytest.mark.parametrize(
    ("ranks", "feed_forward", "is_sliced"),
    [(2, Mlp(4096), True), (3, Mlp(4096), True), (2, Experts(4, 1, 1024), False)],
)
def test_ranks_follow_the_slicing_rule_that_their_engine_declares(ranks, feed_forward, is_sliced):
    model = with_layers(MODEL, [replace(LAYER, feed_forward=feed_forward)] * 4)
    rule = Slicing(frozenset({"attention", "mlp"}), whole_tables=True)
    machines = [machine(name, engine="new", slicing=rule) for name in "abc"]
    first = place(model, machines, ServeOptions("m", tensor_parallel=ranks))[0][0]
    assert [spec.whole_tables for spec in first.specs(model)] == ([True] * ranks if is_sliced else [False])


@matrix(
    ("optimize", "ranks", "workers", "seeds"),
    [("latency", 1, 12, 40), ("throughput", 1, 10, 12), ("throughput", 1, 27, 1), ("latency", 2, 6, 40)],
)
def test_another_worker_never_lowers_the_predicted_speed(optimize, ranks, workers, seeds):
    order = ServeOptions("m", optimize=optimize, tensor_parallel=ranks)
    for seed in range(seeds):
        machines = random_machines(Random(seed), workers)
        placements = [place(SHORT, machines[:count], order) for count in range(workers + 1)]
        # Ranks that were ordered are formed once they can be, whatever that does to the speed.
        speeds = [SPEED[optimize](SHORT, each) * bool(each and len(each[0][0].group) == ranks) for each in placements]
        assert all(later >= earlier * (1 - 1e-6) for earlier, later in itertools.pairwise(speeds)), f"seed {seed}"


@pytest.mark.parametrize("optimize", SPEED)
@pytest.mark.parametrize("stages", [None, 1, 2, 3, 12])
def test_every_replica_has_each_layer_once_within_memory_and_within_the_order(optimize, stages):
    for random in map(Random, range(30)):
        machines = random_machines(random, random.randint(0, 10))
        ranks, replicas = random.choice([1, 2, 3]), random.choice([None, 1, 2])
        order = ServeOptions("m", stages=stages, tensor_parallel=ranks, replicas=replicas, optimize=optimize)
        placement = place(SHORT, machines, order)
        used = [member.name for replica in placement for stage in replica for member in stage.group]
        assert len(used) == len(set(used))
        assert len(placement) <= (replicas or len(machines))
        assert placement or all(member.memory_bytes < 7 * GB for member in machines)
        for replica in placement:
            assert [layer for stage in replica for layer in range(stage.start, stage.end)] == list(range(8))
            assert sum(len(stage.group) for stage in replica) <= (stages or 8) * ranks
            shards = [shard for stage in replica for shard in zip(stage.group, stage.specs(SHORT), strict=True)]
            assert all(spec.memory_bytes <= member.memory_bytes for member, spec in shards)


def test_with_workers_at_40_and_20_tokens_a_second_one_stream_runs_at_40():
    per_token = ShardSpec(MODEL, 0, 32).streamed_bytes / GB
    plan = explain([machine("slow", bandwidth=20 * per_token), machine("fast", bandwidth=40 * per_token)])
    assert plan.tokens_per_second == pytest.approx(40, rel=0.05)
    assert [(shard.worker, shard.layers, shard.replica) for shard in plan.shards] == [
        ("fast", (0, 32), 0),
        ("slow", (0, 32), 1),
    ]


def test_the_fastest_machine_is_filled_and_one_that_would_slow_the_model_is_left_out():
    machines = [machine("gpu", 12, 400), machine("mac", 16, 100), machine("laptop", 8, 10), machine("pi", 0.2)]
    (replica,) = layers(machines)
    assert replica.keys() == {"gpu", "mac"}
    start, end = replica["gpu"]
    assert end - start == costs.GroupCosts(MODEL, (machines[0],)).max_layers(start == 0, end == 32)
    verdicts = {verdict.worker: verdict for verdict in explain(machines).workers}
    assert [name for name, verdict in verdicts.items() if not verdict.is_used] == ["laptop", "pi"]
    assert "would not make the model faster" in verdicts["laptop"].reason
    assert "no room for a layer" in verdicts["pi"].reason


def test_a_distant_machine_loses_to_a_slower_one_nearby():
    machines = [machine("far", bandwidth=400, round_trip_ms=150), machine("near", bandwidth=200)]
    assert layers(machines, replicas=1) == [{"near": (0, 32)}]


def test_ordered_stages_are_filled_by_speed_and_are_the_most_there_may_be():
    (replica,) = layers([machine("a", bandwidth=60), machine("b", bandwidth=20)], stages=2)
    assert replica == {"a": (0, 26), "b": (26, 32)}  # the head counts as about two layers
    assert layers([machine("a"), machine("b")], stages=2) == [{"a": (0, 17), "b": (17, 32)}]
    assert list(map(len, layers([machine("a"), machine("b")], stages=5))) == [2]
    assert layers([machine("a"), machine("tiny", 0.01)], stages=2) == [{"a": (0, 32)}]
    assert explain([machine("a"), machine("b")], stages=5).suggestion.startswith("It runs in 2 of the 5 stages")
    assert "Raise --stages" in explain([machine(name, 8) for name in "abcd"], stages=2).problem


def test_throughput_uses_machines_that_latency_leaves_out():
    machines = [machine("big", bandwidth=40), machine("small", 8, bandwidth=20)]
    assert layers(machines) == [{"big": (0, 32)}]
    assert [replica.keys() for replica in layers(machines, optimize="throughput")] == [{"big", "small"}]


def test_replicas_form_where_there_is_room():
    machines = [machine(name, 12) for name in "abcde"]
    assert list(map(len, layers(machines))) == [2, 2]
    assert list(map(len, layers(machines, replicas=1))) == [2]
    assert explain(machines, replicas=3).suggestion == "There is room for 2 of 3 replicas."
    order = ServeOptions("m")
    running = place(MODEL, machines[:2], order)
    assert [[stage.group[0].name for stage in replica] for replica in extend(MODEL, machines, order, running)] == [
        ["c", "d"]
    ]


def test_weights_stay_where_they_are_unless_moving_them_pays():
    held = [holder("a", 5, 32), holder("z", 0, 5)]
    assert layers(held, replicas=1) == [{"z": (0, 5), "a": (5, 32)}]
    assert layers([*held, machine("a little faster", bandwidth=21)], replicas=1) == [{"z": (0, 5), "a": (5, 32)}]
    assert layers([*held, machine("much faster", bandwidth=40)], replicas=1) == [{"much faster": (0, 32)}]


def test_held_weights_give_way_to_replicas_that_were_ordered():
    held = [holder("a", 5, 32), holder("z", 0, 5)]
    assert "keeps the layers that it holds" in explain(held).workers[0].reason
    assert layers(held, replicas=2) == [{"a": (0, 32)}, {"z": (0, 32)}]


def test_a_newcomer_takes_the_place_of_a_lost_stage():
    machines = [holder("a", 22, 32), machine("new", 64), holder("z", 0, 11)]
    assert list(layers(machines, stages=3)[0]) == ["z", "new", "a"]
    assert list(layers(machines, stages=2, replicas=1)[0]) == ["z", "a"]


@pytest.mark.parametrize(("bandwidth", "is_worth_it"), [(20, False), (24, False), (30, True)])
def test_a_running_placement_gives_way_only_to_a_clearly_faster_one(bandwidth, is_worth_it):
    order = ServeOptions("m")
    old, new = (place(MODEL, [machine("a", bandwidth=each)], order) for each in (20, bandwidth))
    assert is_clearly_faster(MODEL, order, new, old) == is_worth_it


def test_a_shortfall_has_the_numbers_and_options_that_do_fit():
    team = [machine("a", 17.5)]
    assert ShardSpec(MODEL, 0, 32).weight_bytes < team[0].memory_bytes
    message = explain(team).problem
    assert "16.1 GB of bf16 weights, 2.42 GB of KV cache" in message
    assert "its one worker has 17.5 GB" in message
    assert "--dtype q8" in message
    context = int(re.search(r"--context (\d+)", message)[1])
    assert layers(team, replace(MODEL, context=context, kv_tokens=2 * context))
    assert layers(team, replace(MODEL, dtype="q8"))
    assert "--" not in explain([machine("a", 1)]).problem


@matrix("optimize", SPEED)
@matrix("are_loaded", [False, True])
def test_four_times_the_machines_take_about_four_times_the_work_to_plan(optimize, are_loaded):
    def calls(count):
        halves = itertools.cycle([ShardSpec(MODEL, 0, 16), ShardSpec(MODEL, 16, 32)] if are_loaded else [None])
        machines = [machine(f"m{number}", 12, held=next(halves)) for number in range(count)]
        with cProfile.Profile() as profile:
            placement = place(MODEL, machines, ServeOptions("m", optimize=optimize))
        assert sum(map(len, placement)) >= count - 1  # one may lack a partner
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(800) < 5 * calls(200)


@pytest.mark.parametrize(("round_trip_ms", "is_faster"), [(0.05, True), (1, True), (10, False)])
def test_tensor_parallelism_is_suggested_only_where_it_is_faster(round_trip_ms, is_faster):
    machines = [machine(name, bandwidth=60, round_trip_ms=round_trip_ms) for name in "ab"]
    plain, ranked = explain(machines), explain(machines, tensor_parallel=2)
    assert [(shard.worker, shard.rank) for shard in ranked.shards] == [("a", 0), ("b", 1)]
    assert (ranked.tokens_per_second > plain.tokens_per_second) == is_faster
    expected = f"--tensor-parallel 2 would give one stream about {ranked.tokens_per_second:.1f} tokens/s."
    assert plain.suggestion == (expected if is_faster else None)


def test_ranks_are_matched_by_speed_and_combine_with_stages():
    machines = [machine(name, 6, bandwidth) for name, bandwidth in zip("abcd", (100, 20, 90, 25), strict=True)]
    assert layers(machines, tensor_parallel=2)[0].keys() == {"a+c", "b+d"}


@pytest.mark.parametrize("other", [{"engine": "mlx"}, {"slicing": None}], ids=["other engine", "unable"])
def test_machines_that_cannot_be_ranks_make_a_pipeline_and_it_says_so(other):
    machines = [machine("a", 12), dataclasses.replace(machine("b", 12), **other)]
    assert [replica.keys() for replica in layers(machines, tensor_parallel=2)] == [{"a", "b"}]
    assert explain(machines, tensor_parallel=2).suggestion.startswith("It runs as a pipeline")
