"""Pictures through real workers: transformers' answers, whatever is lost on the way."""

import base64

import pytest

from shardctl import Client, LocalCluster
from tests.cluster.streams import stages, totals
from tests.exhaustive import exhaustive, matrix
from tests.models import TOLERANCE
from tests.pictures import PICTURE_CHECKPOINTS, SMOL_VLM, picture_case, smol_vlm_cases
from tests.processes import READY_SECONDS, Processes


def with_data(messages, pictures):
    """The messages as a program sends them, with each picture's file in a URL."""
    files = iter(pictures)

    def sent(part):
        if part["type"] != "image":
            return part
        url = "data:image/png;base64," + base64.b64encode(next(files)).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    return [
        message if isinstance(message["content"], str) else message | {"content": list(map(sent, message["content"]))}
        for message in messages
    ]


def greedy(case):
    return {"temperature": 0, "max_tokens": len(case.tokens), "ignore_eos": True}


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("seeing")) as processes, Client(processes.address) as client:
        processes.broker("--min-workers", 2)
        processes.worker("a")
        processes.worker("b")
        yield processes, client


@pytest.mark.parametrize("name", PICTURE_CHECKPOINTS)
def test_a_tiny_checkpoint_on_two_workers_gives_the_answer_of_transformers(two_workers, name):
    processes, client = two_workers
    case = picture_case(name)
    options = "--dtype", "f32", "--context", 512, "--stages", 2, "--broker", processes.address
    loaded = processes.run("load", case.folder, *options)
    assert loaded.returncode == 0, loaded.stderr
    settings = greedy(case) | {"model": case.folder}
    assert len(client.status()["models"][-1]["shards"]) == 2

    first, again = (client.generate(with_data(case.messages, case.pictures), **settings) for _ in range(2))
    assert (first.prompt_ids, first.tokens) == (case.prompt_ids, case.tokens)
    assert first.logprobs == pytest.approx(case.logprobs, abs=TOLERANCE)
    assert again.logprobs == first.logprobs
    assert again.usage.cached_tokens > case.tiles[-1].start


@exhaustive
def test_smolvlm_on_two_workers_gives_each_of_two_pictures_of_one_size_the_answer_of_transformers():
    cases = smol_vlm_cases()[:2]
    assert cases[0]["prompt_ids"] == cases[1]["prompt_ids"] and cases[0]["tokens"] != cases[1]["tokens"]
    with LocalCluster(SMOL_VLM, workers=2) as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        assert len(stages(client)) == 2
        for case in cases:
            prompt = with_data(case["messages"], case["pictures"])
            reply = client.generate(prompt, temperature=0, max_tokens=len(case["tokens"]), ignore_eos=True)
            assert (reply.prompt_ids, reply.tokens) == (case["prompt_ids"], case["tokens"])


@matrix("name", ["qwen3_5", "gemma3"])
def test_the_loss_of_the_first_worker_or_of_the_broker_changes_nothing(rig, name):
    case = picture_case(name)
    client = rig.client
    rig.start("abc", "--context", 512, model=case.folder)
    prompt = with_data(case.messages, case.pictures)
    settings = {"seed": 1, "temperature": 0.9, "max_tokens": 12, "ignore_eos": True, "speculate": False}
    undisturbed = client.generate(prompt, **settings).logprobs

    def answer_despite(fault):
        linger = rig.processes.folder / "linger"
        linger.touch()
        logprobs = []
        for event in client.stream(prompt, **settings):
            logprobs += [event.logprob] if event.token is not None else []
            if len(logprobs) == 2 and linger.exists():
                fault()
                linger.unlink()
        return logprobs

    def restart_broker():
        rig.broker.kill()
        rig.broker.wait()
        rig.broker = rig.processes.broker()

    assert answer_despite(rig.workers[stages(client)[0]].kill) == undisturbed
    assert totals(client)["failovers"] == 1
    assert answer_despite(restart_broker) == undisturbed
    assert 0 < totals(client)["generated_tokens"] < 12
