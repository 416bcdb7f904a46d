"""The proof that admits each delegated family: a split of it gives what mlx-lm's own, whole model does."""

import importlib
import json

import numpy as np
import pytest

from shardctl.shared.errors import ModelError
from tests.checkpoints import edit_json
from tests.models import DELEGATED_FAMILIES, describe
from tests.worker.engines.pipeline import Pipeline, some_tokens

mx = pytest.importorskip("mlx.core", exc_type=ImportError)
mlx_utils = pytest.importorskip("mlx.utils")

COMMON = {
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 288, "rope_theta": 500.0},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256},
    **{"rms_norm_eps": 1e-5, "attention_bias": False, "mlp_bias": False, "rope_scaling": None},
}
OWN = {
    "cohere": {"logit_scale": 0.5, "use_qk_norm": True},
    "cohere2": {"logit_scale": 0.5, "sliding_window": 7, "sliding_window_pattern": 2},
    "ernie4_5": {"use_bias": False, "tie_word_embeddings": True},
    "exaone4": {"sliding_window": 7, "sliding_window_pattern": "LLLG", "tie_word_embeddings": True},
    "gemma": {"head_dim": 32, "hidden_act": "gelu"},
    "glm4": {"partial_rotary_factor": 0.5, "attention_bias": True},
    "helium": {"tie_word_embeddings": False},
    "nemotron": {"hidden_act": "relu2", "norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    "olmo2": {"tie_word_embeddings": False},
    "olmo3": {"sliding_window": 7, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "seed_oss": {"attention_bias": True, "head_dim": 32, "tie_word_embeddings": False},
    "smollm3": {"no_rope_layer_interval": 2},
    "stablelm": {"use_qkv_bias": True, "partial_rotary_factor": 0.25, "layer_norm_eps": 1e-5},
    "starcoder2": {"hidden_act": "gelu_pytorch_tanh"},
}  # fmt: skip
WITHOUT_SCALING = {"cohere", "cohere2", "ernie4_5", "gemma", "glm4", "helium", "stablelm", "starcoder2"}
# Keys and values are rounded to 16 bits on one side only.
TOLERANCE = 0.01


def write_random(family, folder, **changes):
    """Return mlx-lm's logits for some tokens, as a function."""
    config = {"model_type": family} | COMMON | OWN.get(family, {}) | changes
    classes = importlib.import_module(f"mlx_lm.models.{family}")
    model, random = classes.Model(classes.ModelArgs.from_dict(config)), np.random.default_rng(0)
    weights = {
        name: mx.array(random.normal("norm" in name, 0.1, value.shape), mx.float32)
        for name, value in mlx_utils.tree_flatten(model.parameters())
    }
    model.load_weights(list(weights.items()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    return lambda tokens: np.array(model(mx.array([tokens]))[0])


def split(folder, context=256):
    return Pipeline(describe(folder, "f32", context), (1, 2, 3), engine="mlx")


@pytest.mark.parametrize("family", DELEGATED_FAMILIES)
def test_a_split_equals_the_whole(family, tmp_path):
    whole = write_random(family, tmp_path)
    first, second = some_tokens(22), some_tokens(13, 1)
    forked = first[:12] + some_tokens(2, 2)
    with split(tmp_path) as pipeline:
        prefill = pipeline.step({0: first[:20]})
        pipeline.each("fork", 2, 0, 12)
        ragged = pipeline.step({0: first[20:21], 1: second[:12], 2: forked[12:13]})
        decode = pipeline.step({0: first[21:], 1: second[12:], 2: forked[13:]})
    np.testing.assert_allclose([*prefill, ragged[0], decode[0]], whole(first), atol=TOLERANCE)
    np.testing.assert_allclose([*ragged[1:13], decode[1]], whole(second), atol=TOLERANCE)
    np.testing.assert_allclose([ragged[13], decode[2]], whole(forked)[12:], atol=TOLERANCE)


@pytest.mark.parametrize("family", DELEGATED_FAMILIES)
def test_the_newer_spelling_of_rope_is_honoured_or_refused(family, tmp_path):
    tokens, scaling = some_tokens(20), {"rope_type": "linear", "factor": 4.0}

    def logits_with(parameters):
        config = json.loads((tmp_path / "config.json").read_text())
        parameters |= {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in config}
        del config["rope_scaling"]
        (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": parameters}))
        with split(tmp_path) as pipeline:
            return pipeline.step({0: tokens})

    plain = write_random(family, tmp_path)(tokens)
    np.testing.assert_allclose(logits_with({"rope_type": "default"}), plain, atol=TOLERANCE)
    scaled = write_random(family, tmp_path, rope_scaling=scaling | {"type": "linear"})(tokens)
    if family in WITHOUT_SCALING:
        with pytest.raises(ModelError, match="rope_scaling"):
            logits_with(scaling)
    else:
        assert np.abs(scaled - plain).max() > 5 * TOLERANCE
        np.testing.assert_allclose(logits_with(scaling), scaled, atol=TOLERANCE)


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}


def test_a_scaling_that_is_added_to_the_newer_spelling(tmp_path):
    whole = write_random("olmo2", tmp_path, rope_scaling={"type": "linear", "factor": 4.0})
    edit_json(tmp_path / "config.json", rope_parameters={"rope_type": "default", "rope_theta": COMMON["rope_theta"]})
    with split(tmp_path) as pipeline:
        np.testing.assert_allclose(pipeline.feed(0, some_tokens(20)), whole(some_tokens(20)), atol=TOLERANCE)


def test_a_rope_for_each_kind_of_layer(tmp_path):
    whole, theta = write_random("olmo3", tmp_path, rope_scaling=YARN), {"rope_theta": COMMON["rope_theta"]}
    full = YARN | theta | {"attention_factor": 1.2079441541679836}
    nested = {"full_attention": full, "sliding_attention": theta | {"rope_type": "default"}}
    edit_json(tmp_path / "config.json", rope_theta=None, rope_scaling=None, rope_parameters=nested)
    with split(tmp_path) as pipeline:
        np.testing.assert_allclose(pipeline.feed(0, some_tokens(20), 8), whole(some_tokens(20)), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("olmo2", {"hidden_act": "gelu"}, "hidden_act"),
        ("stablelm", {"head_dim": 32}, "head_dim"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("olmo2", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("olmo2", {"rope_scaling": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("olmo3", {"rope_parameters": {"full_attention": {}, "sliding_attention": YARN}}, "sliding_attention"),
        ("cohere2", {"layer_types": ["sliding_attention"] * 4}, "sliding_window"),
        ("gemma", {"attention_bias": True}, "attention_bias"),
        ("exaone4", {"sliding_window_pattern": 4}, "cannot build"),
    ],
)
def test_what_the_class_would_ignore_is_refused_by_name(family, changes, named, tmp_path):
    write_random(family, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelError, match=named):
        split(tmp_path)


def test_a_window_that_the_class_lacks_limits_the_context(tmp_path):
    write_random("starcoder2", tmp_path, sliding_window=64)
    with pytest.raises(ModelError, match=r"sliding_window .* --context 64 or less"):
        split(tmp_path, context=65)
    split(tmp_path, context=64).each("close")
