"""Embedders and rerankers from GGUF files."""

import json

import numpy as np
import pytest

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.sources import open_container, pin
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.options import ServeOptions
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import shard_weights, tensors_of
from tests.gguf_files import float_tensors, recorded_tensors, write_file
from tests.models import REFERENCE, TINY, TINY_EMBEDDER

RECORDS = {
    case["name"]: case for case in map(json.loads, (REFERENCE / "gguf-embedders.jsonl").read_text().splitlines())
}


def write_embedder(path, name="xlm-roberta", metadata=None, tensors=None):
    own = recorded_tensors(RECORDS[name], float_tensors(REFERENCE / "embeddings" / name))
    return write_file(path, RECORDS[name]["metadata"] | (metadata or {}), own | (tensors or {}))


def describe(name, **options):
    return CheckpointResolver().describe(ServeOptions(str(name), dtype="f32", **options))


def weights_of(model):
    checkpoint = Checkpoint(model.source, lambda _: None)
    groups = shard_weights(ShardSpec(model, 0, model.architecture.layer_count), checkpoint)
    checkpoint.fetch(tensors_of(groups))
    return {(group, name): each.floats(0, each.rows) for group in groups for name, each in groups[group].items()}


@pytest.mark.parametrize("name", RECORDS)
def test_a_file_means_what_its_checkpoint_does(tmp_path, name):
    model, twin = describe(write_embedder(tmp_path / "m.gguf", name)), describe(REFERENCE / "embeddings" / name)
    assert model.architecture.layers == twin.architecture.layers
    assert model.architecture.pooling == twin.architecture.pooling
    assert model.architecture.norm_eps == twin.architecture.norm_eps
    expected = weights_of(twin)
    if ends := twin.architecture.encoder_ends:
        assert model.architecture.encoder_ends.first_position == 0
        expected["inputs", "positions"] = expected["inputs", "positions"][ends.first_position :]
    np.testing.assert_equal(weights_of(model), expected)


REFUSED = [
    ("xlm-roberta", {"bert.pooling_type": None}, {}, "has no 'pooling_type'"),
    ("xlm-roberta", {"bert.pooling_type": 0}, {}, "sets pooling_type to 0"),
    ("xlm-roberta", {"bert.attention.causal": True}, {}, "sets attention.causal to True"),
    ("xlm-roberta", {"general.architecture": "nomic-bert"}, {}, "architecture 'nomic-bert'"),
    ("xlm-roberta", {}, {"blk.0.ffn_gate.weight": np.ones((80, 48), "f4")}, "has the tensor blk.0.ffn_gate"),
    ("xlm-roberta-reranker", {}, {"cls.weight": None, "cls.bias": None}, "without the pooler"),
    ("xlm-roberta-reranker", {"bert.pooling_type": 1}, {}, "sets pooling_type to 1"),
    ("qwen3-embedding", {"qwen3.pooling_type": 4}, {}, "Qwen3 reranker"),
    ("qwen3-embedding", {"qwen3.pooling_type": 1}, {}, "pooling mode mean is not supported"),
]


@pytest.mark.parametrize(("name", "metadata", "tensors", "cause"), REFUSED, ids=[case[-1] for case in REFUSED])
def test_what_is_not_supported_is_named(tmp_path, name, metadata, tensors, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        describe(write_embedder(tmp_path / "m.gguf", name, metadata, tensors))
    assert "config.json" not in str(refusal.value)


def tokenizer_of(path, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(open_container(pin(str(write_embedder(path, metadata=metadata)))))


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"bos_token_id": 1, "eos_token_id": 2}, [1, 3, 4, 5, 0, 2]),
        ({"cls_token_id": 1, "seperator_token_id": 2}, [1, 3, 4, 5, 0, 2]),
        ({"bos_token_id": 1, "eos_token_id": 2, "normalizer.lowercase": False}, [1, 6, 4, 5, 0, 2]),
    ],
)
def test_wordpiece(tmp_path, keys, ids):
    tokens = ["[UNK]", "[CLS]", "[SEP]", "▁cafe", "s", "▁!", "▁Café"]
    tokenizer = tokenizer_of(tmp_path / "m.gguf", model="bert", tokens=tokens, unknown_token_id=0, **keys)
    assert tokenizer.encode("Cafés! s", add_special_tokens=True) == ids
    frame = tokenizer.special_frame(is_pair=True)
    assert (frame.between, frame.has_types) == ([2], True)


def test_unigram(tmp_path):
    scores = {"<s>": 0.0, "<pad>": 0.0, "</s>": 0.0, "<unk>": 0.0, "▁ab": -9.0, "▁a": -1.0, "b": -1.0, "▁": -1.0}
    tokenizer = tokenizer_of(tmp_path / "m.gguf", model="t5", tokens=list(scores), scores=list(scores.values()))
    assert tokenizer.encode("ab  b?", add_special_tokens=True) == [0, 5, 6, 7, 6, 3, 2]
    frame = tokenizer.special_frame(is_pair=True)
    assert (frame.between, frame.has_types) == ([2, 2], False)


@pytest.mark.parametrize(("context", "kv_tokens"), [(160, 10_240), (8192, 32_768), (40_000, 40_000)])
def test_an_encoder_has_its_own_length_and_room_for_many_texts(tmp_path, context, kv_tokens):
    positions = {"position_embd.weight": np.zeros((context, 48), "f2")}
    model = describe(write_embedder(tmp_path / "m.gguf", metadata={"bert.context_length": context}, tensors=positions))
    assert (model.context, model.kv_tokens, model.contexts) == (context, kv_tokens, ())


@pytest.mark.parametrize(("name", "draft"), [(TINY, TINY_EMBEDDER), (TINY_EMBEDDER, TINY)])
def test_an_embedder_neither_is_nor_has_a_draft_model(name, draft):
    with pytest.raises(InvalidRequestError, match="generates no text"):
        CheckpointResolver().describe_draft(ServeOptions(name, draft=draft), describe(name))
