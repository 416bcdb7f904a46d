import json
import math

import pytest

from shardctl.cli.commands.bench import summarise

TEXT = "The first line.\n\nA naïve second one, 你好."


def test_bench_reports_each_concurrency(processes, tiny_cluster):
    options = ("--concurrency", "1,3", "--prompt-tokens", 20, "--max-tokens", 5, "--repeats", 1)
    done = processes.run("bench", "--broker", tiny_cluster.address, *options, "--json")
    rows = json.loads(done.stdout)
    assert [row["concurrency"] for row in rows] == [1, 3]
    assert all(0 < row["first_token_p50_ms"] <= row["first_token_p99_ms"] for row in rows)
    assert all(row["inter_token_p50_ms"] <= row["inter_token_p99_ms"] for row in rows)  # 0 if tokens come in a burst
    assert "total tokens/s" in processes.run("bench", "--broker", tiny_cluster.address, *options).stdout


def test_bench_arithmetic():
    measured = summarise([[[0.1, 0.2, 0.3], [0.4, 0.5, 1.0]], [[0.2, 0.3, 0.4], [0.3, 0.4, 0.5]]])
    assert (measured.concurrency, measured.first_token_p50_ms, measured.first_token_p99_ms) == (2, 200, 400)
    assert (measured.inter_token_p50_ms, measured.inter_token_p99_ms, measured.tokens_per_second) == (100, 500, 8)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [(("--concurrency", "1,x"), 2, "--concurrency"), (("--prompt-tokens", 250), 1, "context ended after 256")],
)
def test_bench_refuses_what_it_cannot_measure(processes, tiny_cluster, options, status, words):
    done = processes.run("bench", "--broker", tiny_cluster.address, *options)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr


def evaluate(processes, cluster, path, *options):
    done = processes.run("eval", path, "--broker", cluster.address, "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_eval_is_the_mean_of_the_scores(processes, tiny_cluster, client, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT + "\n", encoding="utf-16", newline="\r\n")
    scores = client.score(TEXT)
    found = evaluate(processes, tiny_cluster, tmp_path / "text.txt")
    assert found["tokens"] == len(scores)
    assert found["loss"] == pytest.approx(-sum(scores) / len(scores))
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))


def test_eval_scores_each_token_of_a_text_longer_than_the_context_once(processes, tiny_cluster, tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": "abcde" * 400}) + '\n\n{"text": "xyz"}\n')
    found = evaluate(processes, tiny_cluster, tmp_path / "long.jsonl")
    assert (found["documents"], found["tokens"]) == (2, 1999 + 2)


def test_eval_names_the_line_that_the_broker_refuses(processes, tiny_cluster, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"text": "fine"}\n\n{"messages": [{"role": "user"}]}\n')
    done = processes.run("eval", tmp_path / "chat.jsonl", "--broker", tiny_cluster.address)
    assert done.returncode == 2
    assert "chat.jsonl, line 3: Message 1 needs" in done.stderr
