"""Towers and pooling settings in a manifest, and what becomes of manifests that were stored without them."""

import json
import shutil
import zlib

import msgspec
import pytest
from huggingface_hub import constants
from msgspec.structs import replace

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.cli.commands.weights import pull
from shardctl.shared.checkpoint.sources import load_manifest, open_container, pin
from shardctl.shared.checkpoint.tensor_cache import TensorCache
from shardctl.shared.errors import ModelError
from shardctl.shared.protocol.options import ServeOptions
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.checkpoints import edit_json, read_tensors, write_tensors
from tests.hub import OPEN, Hub
from tests.models import REFERENCE

MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
POOLING = {"pooling_mode_lasttoken": True}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path / "home"))


@pytest.fixture
def gemma(tmp_path):
    return shutil.copytree(REFERENCE / "pictures" / "gemma3", tmp_path / "gemma")


@pytest.fixture
def embedder(tmp_path):
    folder = shutil.copytree(REFERENCE / "tiny" / "qwen3", tmp_path / "embedder")
    (folder / "modules.json").write_text(json.dumps(MODULES))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(POOLING))
    return folder


def describe(name, **options):
    return CheckpointResolver().describe(ServeOptions(str(name), **options))


def store_as_earlier_releases_did(source):
    manifest = load_manifest(source)
    config = {
        key: each for key, each in manifest.config.items() if key not in ("image_processor", "sentence_transformers")
    }
    earlier = replace(manifest, config=config, tensors=manifest.language_tensors, is_complete=False)
    encoded = msgspec.json.encode(earlier)
    assert json.loads(encoded).keys() == {"source", "config", "tensors"}
    stored = {"format": 1, "manifest": msgspec.Raw(encoded), "checksum": zlib.crc32(encoded)}
    (TensorCache(source).folder / "manifest.json").write_bytes(msgspec.json.encode(stored))
    return earlier


def test_a_stored_manifest_serves_text_offline_and_gains_its_tower_online(tmp_path, monkeypatch, gemma):
    with Hub(tmp_path / "huggingface", gemma) as hub:
        hub.serve_this_process(monkeypatch)
        pull(OPEN, mmproj="off")
        earlier = store_as_earlier_releases_did(pin(OPEN))

        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        text = describe(OPEN)
        assert text.tower is None
        assert Checkpoint(text.source, lambda _: None).has(earlier.tensors)

        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        seeing = describe(OPEN)
        assert seeing.tower
        assert replace(seeing, tower=None) == text
        hub.sent.clear()
        pull(OPEN)
        assert sum(hub.sent) == sum(each.size for each in load_manifest(text.source).tower_tensors.values())


def test_a_worker_asks_until_its_broker_has_the_whole_manifest(gemma):
    class Broker:
        def __init__(self, manifest):
            self.manifest = lambda: manifest

    source = pin(str(gemma))
    whole = load_manifest(source)
    earlier = store_as_earlier_releases_did(source)
    shutil.rmtree(gemma)
    for given, expected in ((earlier, earlier), (whole, whole), (earlier, whole)):
        assert Checkpoint(source, lambda _: None, Broker(given)).manifest == expected


@pytest.mark.parametrize("lists_subfolders", [True, False])
def test_pooling_comes_from_a_subfolder_on_the_hub(tmp_path, monkeypatch, embedder, lists_subfolders):
    with Hub(tmp_path / "huggingface", embedder) as hub:
        hub.serve_this_process(monkeypatch)
        hub.lists_subfolders = lists_subfolders
        if lists_subfolders:
            store_as_earlier_releases_did(pin(OPEN))
        assert load_manifest(pin(OPEN)).config["sentence_transformers"] == {"modules": MODULES, "pooling": POOLING}
        assert not open_container(pin(OPEN)).repository.has("2_Dense/config.json")


def test_an_embedder_does_not_serve_without_its_pooling(embedder):
    write_tensors(embedder, {name.removeprefix("model."): each for name, each in read_tensors(embedder).items()})
    source = pin(str(embedder))
    store_as_earlier_releases_did(source)
    shutil.rmtree(embedder)
    with pytest.raises(ModelError, match="does not exist"):
        load_manifest(source)


def test_an_edited_pooling_is_read_again(embedder):
    load_manifest(pin(str(embedder)))
    edit_json(embedder / "1_Pooling" / "config.json", include_prompt=True)
    assert load_manifest(pin(str(embedder))).config["sentence_transformers"]["pooling"]["include_prompt"]


@pytest.mark.parametrize(
    ("modules", "cause"),
    [({}, "is not valid"), ([{}], "is not valid"), ([MODULES[1] | {"path": "../other"}], "outside the checkpoint")],
)
def test_faulty_modules_are_named(embedder, modules, cause):
    (embedder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(ModelError, match=f"modules.json of .*{cause}"):
        describe(embedder)


def test_old_bert_files_get_todays_names(embedder):
    vector = "F32", [1], bytes(4)
    tensors = {"bert.embeddings.LayerNorm.gamma": vector, "bert.embeddings.LayerNorm.beta": vector}
    write_tensors(embedder, tensors | {"bert.embeddings.position_ids": ("I64", [1, 1], bytes(8))})
    edit_json(embedder / "config.json", model_type="bert")
    edit_json(embedder / "tokenizer_config.json", model_max_length=1e30)
    manifest = load_manifest(pin(str(embedder)))
    assert manifest.tensors.keys() == {"bert.embeddings.LayerNorm.weight", "bert.embeddings.LayerNorm.bias"}
    assert "model_max_length" not in manifest.config


def test_the_image_processor_has_two_spellings(gemma):
    expected = load_manifest(pin(str(gemma))).config["image_processor"]
    processor = json.loads((gemma / "processor_config.json").read_text())
    (gemma / "preprocessor_config.json").write_text("\ufeff" + json.dumps(processor.pop("image_processor")), "utf-8")
    (gemma / "processor_config.json").write_text(json.dumps(processor))
    assert load_manifest(pin(str(gemma))).config["image_processor"] == expected
    assert (expected["size"], expected["processor_class"]) == ({"height": 48, "width": 48}, "Gemma3Processor")


def with_another_activation(folder):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | {"hidden_act": "relu"})


def without_a_tensor(folder):
    write_tensors(folder, {name: each for name, each in read_tensors(folder).items() if "post_layernorm" not in name})


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (with_another_activation, {}, "sets hidden_act to 'relu'"),
        (without_a_tensor, {}, "has no tensor vision_tower.vision_model.post_layernorm"),
        (lambda folder: (folder / "processor_config.json").write_text("{"), {}, "processor_config.json of"),
        (lambda folder: None, {"context": 32}, "takes up to 36 tokens"),
        (lambda folder: None, {"mmproj": "off"}, ""),
    ],
)
def test_a_tower_that_cannot_run_leaves_the_text_model(gemma, caplog, change, options, cause):
    expected = describe(gemma)
    change(gemma)
    model = describe(gemma, **options)
    assert (model.tower, model.architecture, model.dtype) == (None, expected.architecture, expected.dtype)
    assert cause in caplog.text


def test_a_draft_model_has_no_tower(gemma):
    target = describe(gemma)
    draft = CheckpointResolver().describe_draft(ServeOptions(str(gemma), draft=str(gemma)), target, is_trusted=True)
    assert target.tower and not draft.tower


def test_a_decoder_that_pools_has_the_length_of_its_tokenizer_and_keeps_its_configs_own_section(embedder):
    (embedder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 40}))
    edit_json(embedder / "config.json", sentence_transformers={"activation_fn": "torch.nn.Identity"})
    assert describe(embedder).context == 40
    assert load_manifest(pin(str(embedder))).config["sentence_transformers"]["activation_fn"] == "torch.nn.Identity"
