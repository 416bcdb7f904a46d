"""Tensor parallelism between real worker processes."""

import signal

import pytest

from shardctl import Client, LocalCluster
from tests.cli.outcomes import assert_fails, reply_of
from tests.cluster.streams import TOKENS, answer, totals
from tests.engines import need
from tests.exhaustive import exhaustive
from tests.models import SMOL, TINY, TOLERANCE, smol_cases, tiny_case
from tests.processes import READY_SECONDS, wait_until


def places(client):
    (model,) = client.status()["models"]
    return [(shard["layers"][0], shard["rank"]) for shard in model["shards"]] if model["state"] == "ready" else []


def test_run_with_two_ranks_gives_the_reference_answer(processes):
    case = smol_cases()[0]
    options = ("--model", SMOL, "--workers=2", "--tensor-parallel=2", "--temperature=0", "--max-tokens=24", "--json")
    result = processes.run("run", case["prompt"][0]["content"], *options)
    assert reply_of(result)["tokens"] == case["tokens"]
    assert "rank 1" in result.stderr


@exhaustive
@pytest.mark.parametrize(("engine", "stages"), [("cpu", 2), ("mlx", 1)])
def test_ranks_and_stages_together_match_the_reference(engine, stages):
    options = {"dtype": "f32", "tensor_parallel": 2, "engine": need(engine), "mlx_distributed": engine == "mlx"}
    with LocalCluster(TINY, 2 * stages, **options) as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        assert [rank for _, rank in places(client)] == [0, 1] * stages
        case = tiny_case()
        reply = client.generate(case["prompt_ids"], temperature=0, max_tokens=16)
        assert reply.logprobs == pytest.approx(case["logprobs"], abs=TOLERANCE)


@exhaustive
def test_more_ranks_than_key_value_heads_or_workers_are_refused(processes):
    run = ("run", "Hi", "--model", TINY)
    assert_fails(processes.run(*run, "--workers=2", "--tensor-parallel=3"), 2, "need 3 workers")
    assert_fails(
        processes.run("broker", "--port=0", "--log-level=off", *run[2:], "--tensor-parallel=3"), 2, "among 2 at most"
    )


@exhaustive
@pytest.mark.parametrize(("harm", "rank"), [(signal.SIGKILL, 0), (signal.SIGSTOP, 1)], ids=["kill", "freeze"])
def test_a_lost_rank_is_replaced_and_the_answers_go_on_unchanged(rig, harm, rank):
    rig.processes.broker("--model", TINY, "--min-workers", 3, "--tensor-parallel", 2)
    for name in "abc":
        rig.add(name)
    wait_until(lambda: rig.client.status()["models"] and places(rig.client), READY_SECONDS)
    undisturbed = answer(rig.client)
    victim = rig.workers.pop(rig.client.status()["models"][0]["shards"][rank]["worker"])
    assert rig.answer_despite(lambda: victim.send_signal(harm)) == undisturbed
    assert (places(rig.client), totals(rig.client)["failovers"]) == ([(0, 0), (0, 1)], 1)

    # The last one cannot be a rank alone, and takes the whole model.
    answers = rig.answer_despite(rig.workers.popitem()[1].kill)
    assert all(sum(token is not None for token, _, _ in events) == TOKENS for events in answers)
    assert rig.client.status()["models"][0]["note"].startswith("It runs as a pipeline")
