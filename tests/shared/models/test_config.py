"""Configs as their publishers wrote them, and what is refused."""

import json

import msgspec
import pytest

from shardctl import ModelError
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.models.blocks import Experts
from shardctl.shared.models.families import families
from shardctl.shared.models.spec import Source
from tests.models import FAMILIES, REFERENCE


def parse_config(config):
    return Manifest(Source("m", "v"), config, {}).architecture()


def tiny(family, **changes):
    return json.loads((REFERENCE / "tiny" / family / "config.json").read_text()) | changes


def test_gemma_3_leaves_most_of_its_config_to_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "model_type": "gemma3_text", "num_hidden_layers": 34}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
    a = parse_config({"model_type": "gemma3", "text_config": text, "quantization": {"group_size": 64, "bits": 4}})
    attention = [layer.mixer for layer in a.layers]
    assert {(each.heads, each.kv_heads, each.head_dim) for each in attention} == {(8, 4, 256)}
    assert (a.vocabulary, a.tied_head, a.max_context) == (262_208, True, 131_072)
    assert [each.window for each in attention[4:7]] == [1024, None, 1024]
    assert [(each.rope.theta, each.rope.factor) for each in attention[4:6]] == [(1e4, 1), (1e6, 8)]


@pytest.mark.parametrize("switches", [{}, {"use_sliding_window": True}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_silent_config_means_what_it_does_to_transformers(family, switches):
    from transformers import AutoConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 512, "num_hidden_layers": 30, "num_attention_heads": 32}
    sizes |= {"vocab_size": 64_000, "num_local_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    complete = AutoConfig.for_model(family, **sizes, **switches).to_dict()
    # Without our defaults, so that nothing that transformers leaves out is filled in by them.
    unaided = type("Unaided", (families()[family],), {"defaults": {"rope_theta": None, "rope_local_base_freq": None}})
    assert parse_config({"model_type": family} | sizes | switches) == unaided(complete).architecture()


def test_gemma_4_as_it_is_published():
    """Its config names the sizes of the full layers, where transformers now writes them layer by layer."""
    older = tiny("gemma4_experts", global_head_dim=32, num_global_key_value_heads=2)
    del older["per_layer_config"]
    assert parse_config({"model_type": "gemma4", "text_config": older}) == parse_config(tiny("gemma4_experts"))


@pytest.mark.parametrize("outer", ["idefics3", "smolvlm"])
def test_smolvlm_is_a_llama_whose_head_is_tied_only_if_the_outer_config_says_so(outer):
    config = {"model_type": outer, "text_config": tiny("llama", tie_word_embeddings=True)}
    assert parse_config(config) == parse_config(tiny("llama", tie_word_embeddings=False))
    assert parse_config(config | {"tie_word_embeddings": True}).tied_head


def test_the_axes_of_qwen_3_5s_rope_take_turns():
    def axes(**rope):
        config = tiny("qwen3_5_text", head_dim=256, rope_parameters={"partial_rotary_factor": 0.25} | rope)
        return parse_config(config).layers[1].mixer.rope.axes(256)

    assert axes() == [0, 1, 2] * 10 + [0, 1]
    assert axes(mrope_section=[29, 2, 1]) == [0, 1, 2, 0, 1] + [0] * 27
    with pytest.raises(ModelError, match=r"mrope_section is \[16, 16\]"):
        axes(mrope_section=[16, 16])


def test_no_stage_begins_after_a_layer_whose_cache_is_shared():
    a = parse_config(tiny("gemma4_text"))
    assert [layer.mixer.kv_layer for layer in a.layers] == [None, None, None, None, 3, 2]
    assert a.forbidden_cuts == (3, 4, 5)


def test_kimi_k2_is_deepseek_v3_with_a_step_for_a_ramp():
    scaling = {"type": "yarn", "factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}
    a = parse_config(tiny("deepseek_v3", model_type="kimi_k2", rope_scaling=scaling))
    assert (a.family, a.layers[0].mixer.rope.high_freq_factor) == ("deepseek_v3", 1)


def test_latent_attention_caches_only_the_latent_and_one_key():
    assert parse_config(tiny("deepseek_v3")).layers[0].mixer.state_bytes_per_token == 2 * (32 + 16)


def test_a_window_that_qwen_names_but_does_not_use():
    a = parse_config(tiny("qwen2", sliding_window=32768, max_window_layers=2, layer_types=None))
    assert [layer.mixer.window for layer in a.layers] == [None] * 4


def test_like_layers_are_written_once():
    a = parse_config(tiny("gemma3_text", num_hidden_layers=62, layer_types=None))
    assert (len(a.layers), len(a.layer_list.distinct)) == (62, 2)
    assert len(msgspec.msgpack.encode(a)) < 1000
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(a), type=type(a)).layers == a.layers


def test_yarn_lengthens_the_context():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert parse_config(tiny("qwen3", rope_scaling=scaling)).max_context == 1024


def test_both_names_for_the_number_of_experts():
    older = tiny("qwen3_moe", num_local_experts=None, num_experts=4)
    assert parse_config(older) == parse_config(tiny("qwen3_moe"))
    assert parse_config(older).layers[0].feed_forward == Experts(count=4, active=2, width=32)


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_scaling": {"rope_type": "axial"}}, "axial"),
        ("llama", {"rope_traditional": True}, "rope_traditional"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ("llama", {"quantization_config": {"load_in_4bit": True}}, "quantised with"),
        ("llama", {"quantization": {"bits": 3, "group_size": 64}}, "bits to 3"),
        ("llama", {"quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}}, "nvfp4"),
        ("llama", {"quantization": {"bits": 4, "lm_head": {"bits": 6}}}, "bits to 6"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("qwen3_5_text", {"linear_num_value_heads": 3}, "3 linear value heads"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 4}}}, "per_layer_config"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"topk_group": 1}, "3 experts in 1 of 4 groups"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("mixtral", {"num_experts_per_tok": 5}, "5 of 4 experts"),
        ("mistral", {"sliding_window": 0}, "window"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "8 short and long factors"),
        ("llama", {"hidden_size": "64"}, "hidden_size is '64'. Expected `int`"),
        ("llama", {"vocab_size": None}, "has no 'vocab_size'"),
        ("llama", {"num_hidden_layers": 0}, "no layers"),
        ("llama", {"model_type": ["llama"]}, "not supported"),
    ],
)
def test_what_is_not_implemented_or_makes_no_sense_is_refused_by_name(family, changes, name):
    with pytest.raises(ModelError, match=name):
        parse_config(tiny(family, **changes))
