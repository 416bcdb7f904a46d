"""Pictures through real workers: transformers' answers, whatever is lost on the way."""

import numpy as np
import pytest

from shardctl import Client
from tests.cluster.streams import stages, totals
from tests.engines import need
from tests.exhaustive import exhaustive, matrix
from tests.gguf_pairs import write_pair
from tests.mixed import with_data
from tests.models import TOLERANCE
from tests.pictures import PICTURE_CHECKPOINTS, PICTURE_FAMILIES, SMOL_VLM, picture_case, smol_vlm_cases
from tests.processes import READY_SECONDS


def greedy(case):
    return {"temperature": 0, "max_tokens": len(case.tokens), "ignore_eos": True}


@pytest.mark.parametrize("name", PICTURE_CHECKPOINTS)
def test_a_tiny_checkpoint_on_two_workers_gives_the_answer_of_transformers(two_workers, name):
    case = picture_case(name)
    check_answer(two_workers, case.folder, case)


@matrix("name", PICTURE_FAMILIES, quick=["qwen3_5"])
def test_so_does_a_gguf_file_with_its_mmproj(two_workers, name, tmp_path):
    check_answer(two_workers, str(write_pair(tmp_path, name)), picture_case(name))


def test_a_prompt_with_pictures_is_scored_where_their_rows_are_causal(two_workers):
    case = picture_case("qwen3_5")
    with two_workers.serving(case.folder, "--dtype", "f32", "--context", 512) as client:
        logprobs = client.score(with_data(case.messages, case.pictures))
    position = max(position for position in case.logits if position < len(case.prompt_ids) - 1)
    logits = case.logits[position]
    expected = logits[case.prompt_ids[position + 1]] - np.logaddexp.reduce(logits)
    assert logprobs[position] == pytest.approx(expected, abs=TOLERANCE)


@exhaustive
@pytest.mark.parametrize("engine", ["mlx", "tinygrad"])
def test_the_first_worker_may_have_any_engine(processes, engine):
    case = picture_case("qwen3_5")
    processes.broker("--model", case.folder, "--dtype", "f32", "--context", 512)
    processes.worker("a", "--engine", need(engine))
    with Client(processes.address) as client:
        client.wait_ready(READY_SECONDS)
        assert client.generate(with_data(case.messages, case.pictures), **greedy(case)).tokens == case.tokens


def check_answer(two_workers, model, case):
    with two_workers.serving(model, "--dtype", "f32", "--context", 512) as client:
        first, again = (client.generate(with_data(case.messages, case.pictures), **greedy(case)) for _ in range(2))
    assert (first.prompt_ids, first.tokens) == (case.prompt_ids, case.tokens)
    assert first.logprobs == pytest.approx(case.logprobs, abs=TOLERANCE)
    assert again.logprobs == first.logprobs
    assert again.usage.cached_tokens > case.tiles[-1].start


@exhaustive
def test_smolvlm_on_two_workers_gives_two_pictures_of_one_size_each_its_answer_from_transformers(two_workers):
    cases = smol_vlm_cases()[:2]
    assert cases[0]["prompt_ids"] == cases[1]["prompt_ids"] and cases[0]["tokens"] != cases[1]["tokens"]
    with two_workers.serving(SMOL_VLM) as client:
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

    assert answer_despite(rig.workers[stages(client)[0]].kill) == undisturbed
    assert totals(client)["failovers"] == 1
    assert answer_despite(rig.restart_broker) == undisturbed
    assert 0 < totals(client)["generated_tokens"] < 12
