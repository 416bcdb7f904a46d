"""Models that must be fetched, or cannot be fetched, read or held."""

import re

import pytest

from tests.checkpoints import edit_json
from tests.cli.checkpoints import rename_tensor
from tests.cli.outcomes import assert_fails, reply_of
from tests.exhaustive import exhaustive, matrix
from tests.hub import BUSY, GATED, OPEN, TOKEN


@pytest.fixture
def run(processes):
    defaults = ("Hi", "--workers=1", "--max-tokens=4", "--temperature=0", "--json")
    return lambda model, *options, env=None: processes.run("run", *defaults, "--model", model, *options, env=env)


@pytest.fixture
def serve(processes):
    """For faults that the broker finds alone, since it is quicker without workers."""
    defaults = ("--port=0", "--log-level=off")
    return lambda model, *options, env=None: processes.run("broker", *defaults, "--model", model, *options, env=env)


@exhaustive
def test_an_unknown_model(run, hub):
    assert_fails(run("test/unknown", env=hub.env), 1, "test/unknown is neither a folder nor a model", "HF_TOKEN")


@matrix(
    ("model", "options", "causes"),
    [
        (GATED, [], ["is gated", "HF_TOKEN"]),
        (OPEN, ["--revision=v9"], ["no such revision"]),
        (OPEN, ["--revision", "a" * 40], ["no such revision"]),
        (BUSY, [], ["cannot be reached"]),
    ],
)
def test_a_model_that_the_hub_does_not_give(serve, hub, model, options, causes):
    assert_fails(serve(model, *options, env=hub.env), 1, model, *causes)


@exhaustive
def test_offline_a_model_answers_only_once_it_has_been_downloaded(run, serve, hub):
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    assert_fails(serve(GATED, env=offline), 1, GATED, "HF_HUB_OFFLINE")
    downloaded = reply_of(run(GATED, env=hub.env | {"HF_TOKEN": TOKEN}))
    assert reply_of(run(GATED, env=offline))["tokens"] == downloaded["tokens"] != []


def test_a_mirror_that_lists_no_subfolders_serves_a_model_which_then_answers_offline(run, hub):
    hub.lists_subfolders = False
    downloaded = reply_of(run(OPEN, env=hub.env))
    assert reply_of(run(OPEN, env=hub.env | {"HF_HUB_OFFLINE": "1"}))["tokens"] == downloaded["tokens"] != []


@exhaustive
def test_a_folder_that_does_not_exist(serve, tmp_path):
    assert_fails(serve(tmp_path / "absent"), 1, tmp_path / "absent", "does not exist")


@exhaustive
def test_an_unsupported_architecture(run, checkpoint):
    edit_json(checkpoint / "config.json", model_type="mamba")
    assert_fails(run(checkpoint), 1, "'mamba' is not supported", "llama")


@matrix("changes", [{"num_hidden_layers": "four"}, {"rope_parameters": "llama3"}])
def test_a_config_with_a_wrong_value(serve, checkpoint, changes):
    edit_json(checkpoint / "config.json", **changes)
    assert_fails(serve(checkpoint), 1, "config.json is not valid")


@matrix("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(serve, checkpoint, file):
    (checkpoint / file).unlink()
    assert_fails(serve(checkpoint), 1, f"has no {file}")


@matrix(
    ("file", "cause"),
    [("config.json", "config.json of"), ("tokenizer.json", "The tokenizer of"), ("model.safetensors", "is cut off")],
)
def test_a_file_that_is_cut_off(serve, checkpoint, file, cause):
    content = (checkpoint / file).read_bytes()
    (checkpoint / file).write_bytes(content[: len(content) // 2])
    assert_fails(serve(checkpoint), 1, cause)


@exhaustive
def test_an_index_that_maps_nothing(serve, checkpoint):
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": ["model.safetensors"]}')
    assert_fails(serve(checkpoint), 1, "model.safetensors.index.json")


@exhaustive
def test_a_missing_tensor(run, checkpoint):
    rename_tensor(checkpoint, "model.layers.3.mlp.up_proj.weight")
    assert_fails(run(checkpoint, "--workers=2"), 1, "has no tensor model.layers.3.mlp.up_proj.weight")


@exhaustive
def test_a_model_too_large_is_told_with_the_numbers_and_an_option_that_fits(run, checkpoint):
    edit_json(checkpoint / "config.json", max_position_embeddings=200_000)
    message = assert_fails(run(checkpoint, "--memory=100MB", "--context=200000"), 1, "its one worker has 100 MB")
    assert re.search(r"needs [\d.]+ MB \([\d.]+ kB of bf16 weights, [\d.]+ MB of KV cache", message)
    remedy = re.search(r"or use (--context \d+)", message)[1]
    assert reply_of(run(checkpoint, "--memory=100MB", *remedy.split()))["tokens"]
