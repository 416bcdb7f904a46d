"""`generate`, `chat` and `status`, against a running cluster."""

import json
import re

import pytest

from shardctl import Client
from tests.cli.outcomes import assert_fails, reply_of
from tests.exhaustive import exhaustive, matrix
from tests.models import TINY
from tests.processes import wait_until

GREEDY = ("--temperature=0", "--max-tokens=12")
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def greedy(client):
    return lambda prompt: client.generate(prompt, temperature=0, max_tokens=12)


def test_the_answer_goes_to_stdout_and_the_speed_to_stderr(ask, greedy):
    result = ask("generate", "Hi", *GREEDY, text=False, env={"PYTHONIOENCODING": "utf-8"})
    assert (result.returncode, result.stdout.decode()) == (0, greedy(HI).text + "\n")
    assert re.fullmatch(r"20 prompt tokens.*, 12 tokens at [\d.]+ tokens/s, cut off .*\n", result.stderr.decode())


def test_json_holds_the_whole_reply_and_sampling_options_arrive(ask, client):
    options = {"temperature": 1.5, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "seed": 7, "max_tokens": 16}
    reply = reply_of(ask("generate", "Hi", "--json", *(f"--{k.replace('_', '-')}={v}" for k, v in options.items())))
    expected = client.generate(HI, **options)
    for field in ("text", "tokens", "logprobs", "prompt_ids", "seed", "finish_reason"):
        assert reply[field] == getattr(expected, field)
    assert reply["usage"]["completion_tokens"] == expected.usage.completion_tokens


def test_a_dash_reads_the_prompt_from_stdin(ask, greedy):
    reply = reply_of(ask("generate", "-", "--json", *GREEDY, input="Grüße\nzwei".encode(), text=False))
    assert reply["prompt_ids"] == greedy([{"role": "user", "content": "Grüße\nzwei"}]).prompt_ids


def test_a_dash_after_the_prompt_sends_stdin_too_and_without_one_a_note_says_that_it_is_unread(ask, greedy):
    both = ask("generate", "Sum up.", "-", "--json", *GREEDY, input="One\ntwo")
    assert reply_of(both)["prompt_ids"] == greedy([{"role": "user", "content": "Sum up.\n\nOne\ntwo"}]).prompt_ids
    alone = ask("generate", "Hi", "--json", *GREEDY, input="One\ntwo")
    assert reply_of(alone)["prompt_ids"] == greedy(HI).prompt_ids
    assert "Standard input is not read" in alone.stderr and "Standard input" not in both.stderr


def test_a_chat_takes_a_system_prompt_several_lines_and_a_path(ask, greedy):
    typed = '/system Be brief.\r\n"""def f():\r\n\r\n    /exit\r\n"""\r\n/clear\n/system\n/usr/bin is?\n'
    result = ask("chat", "--json", *GREEDY, input=typed)
    assert result.returncode == 0, result.stderr
    code, path = map(json.loads, result.stdout.splitlines())
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "def f():\n\n    /exit"}]
    assert code["prompt_ids"] == greedy(messages).prompt_ids
    assert path["prompt_ids"] == greedy([{"role": "user", "content": "/usr/bin is?"}]).prompt_ids


@matrix(
    ("typed", "words"),
    [("/claer\n", "no command /claer"), ("/clear all\n", "takes nothing"), ('"""Hi\n', "before the closing")],
)
def test_a_chat_sends_no_mistyped_command_to_the_model(ask, typed, words):
    assert_fails(ask("chat", input=typed), 2, words)


def test_raw_skips_the_chat_template(ask, greedy):
    reply = reply_of(ask("generate", "Hi", "--raw", "--json", *GREEDY))
    assert reply["prompt_ids"] == greedy("Hi").prompt_ids != greedy(HI).prompt_ids


def test_system_opens_the_conversation(ask, greedy):
    reply = reply_of(ask("generate", "Hi", "--system", "Be brief.", "--json", *GREEDY))
    assert reply["prompt_ids"] == greedy([{"role": "system", "content": "Be brief."}, *HI]).prompt_ids


def test_stop_ends_the_answer_before_the_text(ask, greedy):
    whole = greedy(HI).text
    stop = [character for character in whole if character.isascii() and character.isalpha()][1]
    reply = reply_of(ask("generate", "Hi", "--stop", "never said", "--stop", stop, "--json", *GREEDY))
    assert (reply["text"], reply["finish_reason"]) == (whole.partition(stop)[0], "stop")


@matrix("flag", ["--no-kv-cache", "--no-prefix-cache"])
def test_without_a_cache_the_answer_is_the_same(ask, greedy, flag):
    prompt = "A prompt that is long enough to be worth keeping. " * 3
    expected = greedy(prompt)
    assert greedy(prompt).usage.cached_tokens > 0
    reply = reply_of(ask("generate", prompt, "--raw", flag, "--json", *GREEDY))
    assert (reply["tokens"], reply["logprobs"]) == (expected.tokens, expected.logprobs)
    assert reply["usage"]["cached_tokens"] == 0


def test_a_chat_sends_the_same_prompt_ids_as_the_client(ask, greedy):
    result = ask("chat", "--system=Be brief.", "--json", *GREEDY, input="Hi\n\nMore\n/clear\nHi\n/exit\nUnread\n")
    assert result.returncode == 0, result.stderr
    first, second, after_clearing = map(json.loads, result.stdout.splitlines())
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    expected = greedy(messages)
    assert first["prompt_ids"] == after_clearing["prompt_ids"] == expected.prompt_ids
    messages += [{"role": "assistant", "content": expected.text}, {"role": "user", "content": "More"}]
    assert second["prompt_ids"] == greedy(messages).prompt_ids


def test_a_chat_past_the_context_loses_its_oldest_turns_and_says_so(ask, client, greedy):
    def size_of(chat):
        return len(client.generate(chat, max_tokens=0).prompt_ids)

    questions = [f"Question {number}" for number in range(8)]
    result = ask("chat", "--system=Be brief.", "--json", *GREEDY, input="\n".join([*questions, "x" * 300]))
    assert result.returncode == 1 and "the context holds" in result.stderr.splitlines()[-1]
    system, turns, dropped = [{"role": "system", "content": "Be brief."}], [], []
    for question, line in zip(questions, result.stdout.splitlines(), strict=True):
        turns.append({"role": "user", "content": question})
        before = len(turns)
        if size_of(system + turns) >= 256:
            while size_of(system + turns) > 256 - 12:
                del turns[:2]
            dropped.append(str(before - len(turns)))
        expected = greedy(system + turns)
        assert json.loads(line)["prompt_ids"] == expected.prompt_ids
        turns.append({"role": "assistant", "content": expected.text})
    assert re.findall(r"its oldest (\d+) messages were dropped", result.stderr) == dropped != []


def test_a_prompt_past_the_context_is_refused_and_the_next_is_served(ask):
    assert_fails(ask("generate", "x" * 300, "--raw"), 1, "300", "256", "context")
    assert reply_of(ask("generate", "Hi", "--json", *GREEDY))["tokens"]


def test_a_model_that_is_not_served_is_refused(ask):
    assert_fails(ask("generate", "Hi", "--model=other/model"), 1, "other/model")


def test_a_prompt_that_is_not_text_is_refused(ask):
    assert_fails(ask("generate", "caf\udce9"), 2, "prompt")


def test_status_shows_the_shard_map_and_the_workers(ask):
    result = ask("status")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"worker-\d +layers 0-1 .*\n +worker-\d +layers 2-3 ", result.stdout)
    assert re.search(r"^worker-1 .* cpu ", result.stdout, re.M)


def test_status_as_json_finds_the_broker_in_the_environment(processes, tiny_cluster):
    status = reply_of(processes.run("status", "--json", env={"SHARDCTL_BROKER": tiny_cluster.address}))
    assert sorted((w["name"], w["engine"]) for w in status["workers"]) == [("worker-1", "cpu"), ("worker-2", "cpu")]
    assert all(worker["memory_bytes"] > 0 for worker in status["workers"])
    (model,) = status["models"]
    assert (model["id"], model["state"]) == (TINY, "ready")
    assert [(s["layers"], s["replica"], s["rank"]) for s in model["shards"]] == [([0, 2], 0, 0), ([2, 4], 0, 0)]
    assert {"running", "queued"} <= set(status["requests"])
    first, *_, last = model["transitions"]
    assert list(first) == ["time", "from_state", "to_state", "reason"]
    assert (first["from_state"], last["to_state"]) == ("opening", "ready")


@exhaustive
def test_generate_says_what_it_waits_for_also_once_the_model_has_failed(processes):
    processes.broker("--model", TINY, "--capacity-wait", 5)
    processes.worker("small", "--memory", "1MB")
    with Client(processes.address, connect_timeout=60) as client:
        wait_until(lambda: client.status()["models"][0]["state"] == "failed")
    asking = processes.start("generate", "Hi", "--broker", processes.address)
    wait_until(asking.log.read_text)
    assert asking.log.read_text().startswith(f"{TINY} needs ")  # an error would begin "Error: "
