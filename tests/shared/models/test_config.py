"""Configs as their publishers wrote them, and what is refused."""

import json

import pytest

from shardctl import ModelError
from shardctl.shared.models.architecture import Experts
from shardctl.shared.models.config import parse_config
from tests.models import REFERENCE


def tiny(family, **changes):
    return json.loads((REFERENCE / "tiny" / family / "config.json").read_text()) | changes


def test_gemma_3_leaves_most_of_its_config_to_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "model_type": "gemma3_text", "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    a = parse_config({"model_type": "gemma3", "text_config": text, "quantization": {"group_size": 64, "bits": 4}})
    assert (a.heads, a.kv_heads, a.head_dim, a.vocabulary, a.tied_head) == (8, 4, 256, 262_208, True)
    assert [a.window_of(layer) for layer in (4, 5, 6)] == [1024, 131_072, 1024]
    assert [(a.rope_of(layer).theta, a.rope_of(layer).factor) for layer in (4, 5)] == [(1e4, 1), (1e6, 8)]


def test_a_window_that_qwen_names_but_does_not_use():
    assert parse_config(tiny("qwen2", sliding_window=32768, max_window_layers=2, layer_types=None)).sliding_layers == ()


def test_yarn_lengthens_the_context():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert parse_config(tiny("qwen3", rope_scaling=scaling)).max_context == 1024


def test_both_names_for_the_number_of_experts():
    older = tiny("qwen3_moe", num_local_experts=None, num_experts=4)
    assert parse_config(older).experts == parse_config(tiny("qwen3_moe")).experts == Experts(4, 2)


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, "proportional"),
        ("llama", {"rope_traditional": True}, "rope_traditional"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ("llama", {"quantization_config": {"load_in_4bit": True}}, "quantised with"),
        ("llama", {"quantization": {"bits": 3, "group_size": 64}}, "bits to 3"),
        ("llama", {"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, "mxfp4"),
        ("llama", {"quantization": {"bits": 4, "lm_head": {"bits": 6}}}, "bits to 6"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1.1}}, "mscale"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
        ("mistral", {"sliding_window": 0}, "window"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "8 short and long factors"),
        ("llama", {"model_type": ["llama"]}, "not supported"),
    ],
)
def test_what_is_not_implemented_or_makes_no_sense_is_refused_by_name(family, changes, name):
    with pytest.raises(ModelError, match=name):
        parse_config(tiny(family, **changes))
