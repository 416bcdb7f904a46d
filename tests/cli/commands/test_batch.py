import json
import signal

import pytest

from tests.cli.outcomes import assert_fails
from tests.exhaustive import exhaustive
from tests.mixed import ANSWER_TOKENS, RED, SEEING, asking_about, greedy
from tests.models import TINY
from tests.processes import wait_until

HI = [{"role": "user", "content": "Hi"}]
BRIEF = {"role": "system", "content": "Be brief."}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def write(tmp_path):
    def write(lines):
        texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
        (tmp_path / "prompts").write_text("\n".join(texts))
        return tmp_path / "prompts"

    return write


def results_of(file):
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


def line_count(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


def test_a_batch_that_is_interrupted_twice_equals_an_undisturbed_one(processes, tiny_cluster, write, out, tmp_path):
    prompts = write(f"Say {number % 500}" for number in range(1000))
    command = ("batch", prompts, "--broker", tiny_cluster.address, "--seed", 7, "--max-tokens", 2, "--raw")
    assert processes.run(*command, "--output", tmp_path / "undisturbed").returncode == 0
    for lines, number, status in [(100, signal.SIGINT, 130), (300, signal.SIGKILL, -signal.SIGKILL)]:
        process = processes.start(*command, "--output", out, "--concurrency", 32)
        wait_until(lambda lines=lines: line_count(out) >= lines)
        process.send_signal(number)
        assert process.wait() == status
        assert line_count(out) < 1000
    out.write_bytes(out.read_bytes()[:-20])
    assert "Going on after line" in processes.run(*command, "--output", out).stderr
    assert out.read_bytes() == (tmp_path / "undisturbed").read_bytes()
    texts = [result["text"] for result in results_of(out)]
    assert len(texts) == 1000
    assert texts[:500] != texts[500:]  # the same prompts, with other seeds
    assert_fails(processes.run(*command, "--output", out, "--top-k", 5), 2, out, "--top-k was not given")


def test_each_kind_of_line_is_answered_and_a_bad_one_is_recorded(ask_mixed, mixed_client, write, out):
    def text_of(prompt, **keywords):
        return mixed_client.generate(prompt, **{"model": TINY, "temperature": 0, "max_tokens": 4} | keywords).text

    def openai_line(url, **body):
        return {"custom_id": url, "method": "POST", "url": url, "body": body}

    picture_chat = [{"role": "system", "content": "Look."}, *asking_about(RED)]
    good = [
        ({"id": 7, "prompt": "Hi", "label": "x"}, text_of([BRIEF, *HI])),
        ({"messages": HI, "temperature": 2, "seed": 5.0}, text_of([BRIEF, *HI], temperature=2, seed=5)),
        (openai_line("/v1/chat/completions", messages=HI, max_tokens=9, n=2), text_of([BRIEF, *HI], max_tokens=9)),
        (openai_line("/v1/completions", prompt="Hi", logprobs=1, stream=True), text_of("Hi")),
        (openai_line("/v1/responses", input="Hi"), text_of([BRIEF, *HI])),
        (
            {"messages": picture_chat, "model": SEEING, "max_tokens": ANSWER_TOKENS},
            greedy(mixed_client, picture_chat).text,
        ),
    ]
    bad = [
        ('{"prompt": ', "not one JSON value"),
        ({"question": "Hi"}, 'Expected a string "prompt"'),
        ({"prompt": "long " * 300}, "The prompt has"),
        ({"prompt": "Hi", "temperature": -1}, "temperature must be"),
        ({"prompt": "Hi", "model": "gpt-4o"}, "does not serve 'gpt-4o'"),
        ({"messages": [{"role": "user", "content": 5}]}, "content"),
        (openai_line("/v1/embeddings", input="Hi"), "The url must be"),
    ]
    options = ("--model", TINY, "--temperature", 0, "--max-tokens", 4, "--system", BRIEF["content"])
    run = ask_mixed("batch", write(line for line, _ in bad + good), "--output", out, *options)
    assert run.returncode == 0, run.stderr
    assert "all 13 lines, 7 of them with an error" in run.stderr
    assert "'label' has no effect" in run.stderr
    results = results_of(out)
    assert [result["line"] for result in results] == list(range(1, 14))
    for result, (_, cause) in zip(results, bad, strict=False):
        assert cause in result["error"]
        assert "text" not in result
    answers = results[len(bad) :]
    assert [answer["text"] for answer in answers] == [text for _, text in good]
    assert (answers[0]["id"], answers[0]["finish_reason"], answers[0]["usage"]["completion_tokens"]) == (7, "length", 4)
    assert (answers[2]["custom_id"], len(answers[2]["other_choices"])) == ("/v1/chat/completions", 1)
    assert len(answers[3]["logprobs"]) == 4


def test_a_failure_of_the_cluster_is_blamed_on_no_line(processes, write, out):
    processes.broker("--model", TINY, "--capacity-wait", 0)
    wait_until(lambda: processes.run("status", "--broker", processes.address).returncode == 0)
    run = processes.run("batch", write(["Hi", "Bye"]), "--output", out, "--broker", processes.address)
    assert (run.returncode, out.read_bytes()) == (1, b"")
    assert "has 0 of 2 lines. The same command goes on" in run.stderr


@exhaustive
def test_a_tool_call_is_written_without_its_random_id(processes, smol_cluster, out):
    parameters = {"type": "object", "properties": {"unit": {"enum": ["C"]}}, "required": ["unit"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    line = json.dumps({"messages": HI, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False})
    options = ("--broker", smol_cluster.address, "--temperature", 0, "--max-tokens", 64)
    assert processes.run("batch", "-", "--output", out, *options, input=line).returncode == 0
    (result,) = results_of(out)
    (call,) = result["tool_calls"]
    assert (result["finish_reason"], list(call)) == ("tool_calls", ["name", "arguments"])
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"unit": "C"})


def test_the_input_is_never_the_output(processes, write):
    prompts = write(["Hi"])
    assert_fails(processes.run("batch", prompts, "--output", prompts, "--overwrite"), 2, "is the input")
    assert prompts.read_text() == "Hi"
