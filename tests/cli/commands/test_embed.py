"""`embed`, and what the other commands make of a model that embeds."""

import json

import pytest

from tests.cli.outcomes import assert_fails
from tests.exhaustive import exhaustive
from tests.mixed import TEXTS, VECTORS, shortened
from tests.models import TINY_EMBEDDER
from tests.processes import READY_SECONDS, wait_until


def vectors_of(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_arguments_and_the_lines_of_a_windows_file(ask_mixed):
    saved = f"{TEXTS[1]}\r\n\r\n{TEXTS[3]} \r\n".encode("utf-16")
    result = ask_mixed("embed", TEXTS[0], "-", TEXTS[4], input=saved, text=False)
    assert vectors_of(result) == [VECTORS[index] for index in (0, 1, 3, 4)]


def test_its_options(ask_mixed):
    assert vectors_of(ask_mixed("embed", TEXTS[0], "--dimensions", 8)) == [shortened(0, 8)]
    assert_fails(ask_mixed("embed", *TEXTS, "--no-truncate"), 1, "Text 5 of 5")


def test_a_cluster_without_such_a_model_says_how_to_get_one(ask):
    assert_fails(ask("embed", "a"), 2, "this needs an embedding model", "shardctl load sentence-transformers/")


@pytest.mark.parametrize("command", [["chat"], ["bench"], ["eval", "-"]], ids=" ".join)
def test_a_command_that_needs_text_refuses_it(ask_mixed, command):
    assert_fails(ask_mixed(*command, "--model", TINY_EMBEDDER, input="Hi there"), 2, "is an embedding model")


def test_status_says_what_each_model_does(ask_mixed):
    shown = ask_mixed("status", env={"COLUMNS": "300"}).stdout
    assert [shown.count(words) for words in ("embeds in 48 dimensions", "reranks,", "sees pictures")] == [1, 1, 1]


@exhaustive
def test_run_points_to_up_and_up_to_embed(processes):
    assert_fails(processes.run("run", "--model", TINY_EMBEDDER, "Hi"), 2, "is an embedding model", "shardctl up")
    up = processes.start("up", "--model", TINY_EMBEDDER, "--workers", 1, "--port", processes.port, "--no-http")
    wait_until(lambda: "Ctrl-C" in up.log.read_text(), READY_SECONDS)
    assert f"shardctl embed --broker {processes.address} TEXT" in up.log.read_text()
