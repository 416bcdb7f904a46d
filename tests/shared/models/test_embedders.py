"""How the configs and the sentence-transformers files of models that embed or rerank are read."""

import msgspec
import pytest

from shardctl import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.families import read_architecture
from shardctl.shared.models.pooling import Pooling

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
RERANKER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
IDENTITY = "torch.nn.modules.linear.Identity"


def files(*modules, **others):
    listed = [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", *modules)]
    return {"sentence_transformers": {"modules": listed, **others}}


def read(settings):
    return read_architecture({"model_type": "bert"} | SIZES | settings)


@pytest.mark.parametrize(
    ("settings", "pooling"),
    [
        ({}, Pooling("mean", 64)),
        (files("Pooling", pooling={"pooling_mode": ["cls"]}), Pooling("cls", 64)),
        (files("Pooling", pooling={"pooling_mode": "mean", "pooling_mode_cls_token": True}), Pooling("mean", 64)),
        (
            files("Pooling", "Normalize", pooling={"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}),
            Pooling("cls", 64, normalise=True),
        ),
        (files("Pooling", pooling={}, config={"do_lower_case": True}), Pooling("mean", 64, lower_case=True)),
        (RERANKER, Pooling("cls", 1, is_reranker=True)),
        ({"model_type": "qwen3"}, None),
        ({"model_type": "qwen3"} | files("Pooling", pooling={"pooling_mode_lasttoken": True}), Pooling("last", 64)),
    ],
)
def test_pooling(settings, pooling):
    architecture = read(settings)
    assert architecture.pooling == pooling
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(architecture), type=Architecture) == architecture


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({}, 512),
        ({"model_max_length": 300}, 300),
        ({"model_max_length": 300} | files(config={"max_seq_length": 400}), 400),
        (files(config={"max_seq_length": 600}), 512),
        ({"model_type": "xlm-roberta", "max_position_embeddings": 8194}, 8192),
    ],
)
def test_the_length_of_a_text(settings, length):
    assert read(settings).max_context == length


@pytest.mark.parametrize(
    ("settings", "activation"),
    [
        ({}, "sigmoid"),
        ({"sbert_ce_default_activation_function": IDENTITY}, "identity"),
        ({"sentence_transformers": {"activation_fn": IDENTITY, "version": "4.1.0"}}, "identity"),
        (files(model={"activation_fn": IDENTITY}), "identity"),
    ],
)
def test_the_activation_of_a_score(settings, activation):
    assert read(RERANKER | settings).encoder_ends.score_activation == activation


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (files("Pooling", "Dense", pooling={}), "a Dense module"),
        (files("Pooling", pooling={"pooling_mode": "weightedmean"}), "pooling mode weightedmean"),
        (files("Pooling", pooling={"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}), "cls with mean"),
        (files("Pooling"), "lacks that module's config.json"),
        (files(model={"prompts": {"query": "query: "}, "default_prompt_name": "query"}), "default_prompt_name"),
        (files(model={"truncate_dim": 32}), "truncate_dim"),
        (files(config={"modality_config": {"text": {}, "message": {}}}), "chat template"),
        (files(config={"max_seq_length": "long"}), "max_seq_length"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"num_attention_heads": 3}, "among 3 heads"),
        (RERANKER | {"id2label": None}, "2 labels"),
        (RERANKER | {"sbert_ce_default_activation_function": "torch.nn.Tanh"}, "torch.nn.Tanh"),
        ({"model_type": "qwen3"} | files("Pooling", pooling={"pooling_mode": "mean"}), "only lasttoken"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, cause):
    with pytest.raises(ModelError, match=cause):
        read(settings)
