"""Which adapters are opened, what is read of them, and what the others are refused with."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.checkpoint.sources import load_manifest
from shardctl.shared.errors import ModelError, ModelNotFoundError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.support import Support
from shardctl.shared.protocol.options import ServeOptions
from shardctl.worker.engines.cpu import SUPPORT
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.lora import adaptable_modules, low_rank_weights
from tests.adapters import adapter_tensors, peft_modules, with_adapter, write_adapter
from tests.checkpoints import write_tensors
from tests.gguf_pairs import write_pair
from tests.hub import OPEN, Hub
from tests.models import CHECKPOINTS, REFERENCE, TINY, TINY_EMBEDDER, describe

LAYER = "base_model.model.model.layers."
OUTPUT = f"{LAYER}0.self_attn.o_proj"
ONES = np.ones((4, 4), np.float32)


def opened(adapter, base=TINY, **options):
    return CheckpointResolver().describe(ServeOptions(str(base), adapter=str(adapter), **options))


def products(adapter, base=TINY):
    """What is added to each matrix, by its layer and its name."""
    model = opened(adapter, base)
    spec = ShardSpec(model, 0, model.architecture.layer_count)
    layers = low_rank_weights(spec, Checkpoint(model.source, lambda _: None), lambda _: None)
    return {(layer, name): each.up @ each.down for layer, own in layers.items() for name, each in own.items()}


def assert_same(adapter, other, base=TINY):
    found, expected = products(adapter, base), products(other, base)
    assert found.keys() == expected.keys()
    for key, product in expected.items():
        assert_array_equal(found[key], product)


@pytest.mark.parametrize(
    "folder", [*(f"tiny/{name}" for name in CHECKPOINTS), *(f"pictures/{name}" for name in ("gemma3", "idefics3"))]
)
def test_modules_have_the_paths_and_shapes_that_peft_gives(folder):
    model = describe(REFERENCE / folder, "f32")
    spec, manifest = ShardSpec(model, 0, model.architecture.layer_count), load_manifest(model.source)
    modules = [module for layer in spec.layers for module in adaptable_modules(spec, manifest, layer).values()]
    # Routers are linear modules only in earlier releases of transformers.
    own = {each.path: [each.outputs, each.inputs] for each in modules if not each.path.endswith((".gate", ".router"))}
    assert own == peft_modules(folder)


@pytest.mark.parametrize("name", ["gemma3", "idefics3"])
def test_a_gguf_model_with_its_mmproj_has_the_paths_of_its_multimodal_class(tmp_path, name):
    model = describe(write_pair(tmp_path, name), "f32")
    modules = adaptable_modules(ShardSpec(model, 0, 1), load_manifest(model.source), 0)
    assert {module.path for module in modules.values()} <= peft_modules(f"pictures/{name}").keys()


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 3 / 4),
        ({"use_rslora": True}, 3 / 2),
        ({"lora_alpha": 0.5, "alpha_pattern": None}, 1 / 8),
        ({"alpha_pattern": {"proj": 100, "o_proj": 8, "self_attn.o_proj": 100}}, 2),
        ({"alpha_pattern": {"^model.layers.0.self_attn.o_proj": 8}}, 2),
        ({"init_lora_weights": "gaussian", "lora_dropout": 0.5, "a_later_setting": 1}, 3 / 4),
    ],
)
def test_the_scale(tmp_path, settings, scale):
    tensors = adapter_tensors()
    expected = scale * tensors[f"{OUTPUT}.lora_B.weight"] @ tensors[f"{OUTPUT}.lora_A.weight"]
    assert_allclose(products(write_adapter(tmp_path, **settings))[0, "output"], expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_half_precision(tmp_path, dtype):
    exact = {name: np.round(each * 64) / 64 for name, each in adapter_tensors().items()}
    stored = {
        name: each.astype("<f2") if dtype == "F16" else (each.view("<u4") >> 16).astype("<u2")
        for name, each in exact.items()
    }
    half = write_adapter(tmp_path / "half")
    write_tensors(half, {name: (dtype, each.shape, each.tobytes()) for name, each in stored.items()})
    (half / "model.safetensors").replace(half / "adapter_model.safetensors")
    assert_same(half, write_adapter(tmp_path / "full", tensors=exact))


@pytest.mark.parametrize("prefix", ["base_model.model.language_model.model.", "base_model.model.model.", "model."])
def test_the_language_model_may_lie_at_any_of_its_paths(tmp_path, prefix):
    tensors = adapter_tensors("pictures/gemma3")
    moved = {prefix + name.partition("language_model.")[2]: each for name, each in tensors.items()}
    usual = write_adapter(tmp_path / "usual", tensors=tensors)
    assert_same(write_adapter(tmp_path / "moved", tensors=moved), usual, REFERENCE / "pictures" / "gemma3")


def test_a_model_and_an_adapter_in_one_folder_and_a_file_for_the_folder(tmp_path):
    both = write_adapter(shutil.copytree(TINY, tmp_path / "both"))
    assert_same(both / "adapter_model.safetensors", write_adapter(tmp_path / "alone"), both)


def test_from_the_hub_and_then_offline(tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "adapter")
    with Hub(tmp_path / "cache", folder) as hub:
        hub.serve_this_process(monkeypatch)
        assert opened(OPEN).adapter.version == hub.commit
        assert_same(OPEN, folder)
        assert sum(hub.sent) == (folder / "adapter_model.safetensors").stat().st_size
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_same(OPEN, folder)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"peft_type": None}, "has no peft_type"),
        ({"use_dora": True}, "DoRA"),
        ({"bias": "lora_only"}, "trained biases"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "replicated layers"),
        *(({"init_lora_weights": kind}, f"'{kind}', so") for kind in ("pissa_niter_4", "olora", "loftq", "corda")),
        ({"r": 8}, "calls for rank 8"),
        ({"r": 0}, r"not valid: .*\$\.r"),
        ({"lora_alpha": "16"}, "not valid: .*lora_alpha"),
        ({"lora_alpha": float("nan")}, "alpha is not finite"),
        ({"lora_alpha": 1e300}, "alpha is not finite"),
        ({"rank_pattern": {"(": 4}}, "no regular expression"),
    ],
    ids=str,
)
def test_settings_that_are_refused(tmp_path, settings, cause):
    with pytest.raises(ModelError, match=cause):
        opened(write_adapter(tmp_path, **settings))


def pair(path, inputs=64, outputs=64):
    a, b = np.ones((4, inputs), np.float32), np.ones((outputs, 4), np.float32)
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({}, "holds no tensors"),
        (pair("base_model.model.lm_head"), "changes the head"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": ONES}, "changes the embedding"),
        (pair("base_model.model.model.vision_tower.encoder.layers.0.mlp.fc1"), "changes the vision or audio tower"),
        (pair(f"{LAYER}0.mlp.experts.3.up_proj"), "changes the experts"),
        (pair(f"{LAYER}0.mlp.experts"), "changes the experts"),
        ({f"{LAYER}0.input_layernorm.weight": ONES}, r"more than the projections of layers \(.*input_layernorm"),
        ({f"{OUTPUT}.lora_A.weight": ONES}, "but no .*lora_B"),
        (pair(OUTPUT) | pair("model.layers.0.self_attn.o_proj"), "twice"),
        (pair(OUTPUT, outputs=96), "does not fit .* 96 by 64, and the model's is 64 by 64. It names some/base as its"),
        (pair(f"{LAYER}4.self_attn.o_proj"), "adapts layer 4, and the model has 4 layers"),
        (pair(f"{LAYER}0.self_attn.qkv_proj"), "adapts self_attn.qkv_proj in layer 0, where the model has only self"),
        (pair(OUTPUT) | pair(f"{LAYER}1.self_attn.o_proj"), "made for 2 layers, and the model has 4"),
        ({name: each * np.inf for name, each in pair(f"{LAYER}3.self_attn.o_proj").items()}, "o_proj.* not finite"),
        ({name: each.astype(np.int8) for name, each in pair(OUTPUT).items()}, "stored as I8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_are_refused(tmp_path, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        opened(write_adapter(tmp_path, tensors=tensors, target_modules=["o_proj"], base_model_name_or_path="some/base"))


def test_files_that_are_refused(tmp_path):
    weights = write_adapter(tmp_path) / "adapter_model.safetensors"
    with pytest.raises(ModelError, match=r"is a LoRA adapter, not a model.*--adapter"):
        describe(tmp_path, "auto")
    with pytest.raises(ModelError, match="An adapter on a xlm-roberta model is not supported"):
        opened(tmp_path, TINY_EMBEDDER)
    with pytest.raises(ModelError, match=r"has no adapter_config\.json"):
        opened(TINY)
    with pytest.raises(ModelNotFoundError, match="neither a folder nor"):
        opened(tmp_path / "typo")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut off"):
        opened(tmp_path)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(ModelError, match="a pickle"):
        opened(tmp_path)


@pytest.mark.parametrize(("stated", "warns"), [("someone/Llama", False), (None, False), ("someone/mistral", True)])
def test_a_base_of_another_name_is_served_with_a_warning(tmp_path, caplog, stated, warns):
    assert opened(write_adapter(tmp_path, base_model_name_or_path=stated)).adapter
    assert ("as its base" in caplog.text) == warns


def test_an_adapter_changes_the_version_and_what_is_needed_but_not_the_draft(tmp_path):
    base = describe(TINY, "f32")
    one = with_adapter(base, write_adapter(tmp_path / "one"))
    other = with_adapter(base, write_adapter(tmp_path / "other", tensors=adapter_tensors(seed=1)))
    assert len({base.version, one.version, other.version}) == 3
    assert one.missing_from(Support(SUPPORT.blocks - {"adapter"}, SUPPORT.encodings)) == {"adapter"}
    options = ServeOptions(TINY, adapter=str(tmp_path / "one"), draft=TINY)
    assert CheckpointResolver().describe_draft(options, one, is_trusted=True).adapter is None
