"""Workers of different engines in one cluster."""

import pytest

from shardctl import CapacityError, Client
from tests.checkpoints import edit_json, make_variant
from tests.cluster.streams import wait_for_stages
from tests.engines import ENGINES, need
from tests.exhaustive import exhaustive
from tests.models import DELEGATED_FAMILIES, SMOL, TOLERANCE, smol_cases


@exhaustive
def test_one_worker_of_each_engine_answer_together(processes):
    for engine in map(need, ENGINES):
        processes.worker(engine, "--engine", engine)
    processes.broker("--model", SMOL, "--dtype", "f32", "--context", 128, "--min-workers", 3, "--stages", 3)
    case = smol_cases()[0]
    with Client(processes.address) as client:
        wait_for_stages(client, 3)
        reply = client.generate(case["prompt"], temperature=0, max_tokens=24)
        status = client.status()
    assert {worker["engine"]: worker["steps"] > 0 for worker in status["workers"]} == dict.fromkeys(ENGINES, True)
    assert (reply.text, reply.tokens, status["totals"]["failovers"]) == (case["text"], case["tokens"], 0)
    assert reply.logprobs == pytest.approx(case["logprobs"], abs=TOLERANCE)


def test_a_model_is_not_placed_where_it_cannot_run(processes, tmp_path):
    folder = make_variant("llama-2", tmp_path / "model")
    edit_json(folder / "config.json", model_type=DELEGATED_FAMILIES[0])
    processes.broker("--model", folder, "--capacity-wait", 0)
    processes.worker("a", "--engine", "cpu")
    with Client(processes.address) as client, pytest.raises(CapacityError, match="shardctl worker --engine mlx"):
        client.wait_ready(120)
