"""Workers of different engines in one cluster."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shardctl import CapacityError, Client
from tests.checkpoints import edit_json, make_variant
from tests.cluster.streams import stages, totals, wait_for_stages
from tests.engines import ENGINES, need
from tests.exhaustive import exhaustive, needs_device
from tests.models import DELEGATED_FAMILIES, SMOL, TINY, TOLERANCE, smol_cases, tiny_case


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


@needs_device
@pytest.mark.parametrize("lost", ["device", "processor"])
def test_a_device_and_a_processor_survive_the_loss_of_either(rig, pytestconfig, lost):
    rig.processes.broker("--model", TINY, "--dtype", "f32", "--draft", "off", "--min-workers", 2, "--stages", 2)
    rig.add("device", "--engine", "tinygrad", "--device", pytestconfig.getoption("--device"))
    rig.add("processor", "--engine", "cpu")
    wait_for_stages(rig.client, 2)
    case = tiny_case()
    # The processor stops in the middle of the answer, so that the loss cannot come too late.
    rig.set_fault("processor", f"hang from {len(case['prompt_ids']) + len(case['tokens']) // 2}")
    with ThreadPoolExecutor(1) as pool:
        settings = {"temperature": 0, "max_tokens": len(case["tokens"]), "ignore_eos": True}
        answer = pool.submit(rig.client.generate, case["prompt_ids"], **settings)
        try:
            rig.wait_until_stuck("processor")
            rig.workers[lost].kill()
            rig.workers[lost].wait()
        finally:
            rig.set_fault("processor", "")
        reply = answer.result()
    assert reply.tokens == case["tokens"]
    assert reply.logprobs == pytest.approx(case["logprobs"], abs=TOLERANCE)
    assert (stages(rig.client), totals(rig.client)["failovers"]) == (list({"device", "processor"} - {lost}), 1)


def test_a_model_is_not_placed_where_it_cannot_run(processes, tmp_path):
    folder = make_variant("llama-2", tmp_path / "model")
    edit_json(folder / "config.json", model_type=DELEGATED_FAMILIES[0])
    processes.broker("--model", folder, "--capacity-wait", 0)
    processes.worker("a", "--engine", "cpu")
    with Client(processes.address) as client, pytest.raises(CapacityError, match="shardctl worker --engine mlx"):
        client.wait_ready(120)
