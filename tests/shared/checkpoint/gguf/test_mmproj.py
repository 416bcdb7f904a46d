"""The vision tower of a GGUF model: what its file means, which file is taken, and how it is kept."""

import shutil

import msgspec
import numpy as np
import pytest
from gguf import GGMLQuantizationType
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.standby.model_list import ModelList, ServedModel
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.persistence.served_models import StateFile
from shardctl.cli.commands.cache import cache_entries, remove
from shardctl.cli.commands.weights import pull
from shardctl.shared.checkpoint.gguf.file_names import mmproj_files_for
from shardctl.shared.checkpoint.gguf.header import Header, header_of
from shardctl.shared.checkpoint.gguf.mmproj.translation import add_tower
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.sources import load_manifest, open_container, open_repository, pin
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.protocol.options import ServeOptions
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.converted import ConvertedWeights
from tests.checkpoints import tower_values
from tests.gguf_files import write_gguf
from tests.gguf_pairs import PAIRS, pair_tensors, write_mmproj, write_model, write_pair
from tests.hub import OPEN, Hub
from tests.models import REFERENCE


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path / "home"))


def describe(name, pinned=None, **options):
    return CheckpointResolver().describe(ServeOptions(str(name), **options), pinned)


def assert_same_tower(model, name, tolerance=0.0):
    expected = tower_values(describe(REFERENCE / "pictures" / name).source)
    values = tower_values(model.source)
    assert values.keys() == expected.keys()
    for tensor, each in expected.items():
        np.testing.assert_allclose(values[tensor], each, atol=1e-7 + tolerance * np.abs(each).max(), err_msg=tensor)


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_means_what_its_checkpoint_does(tmp_path, name):
    write_pair(tmp_path / "pair", name)
    model, twin = describe(tmp_path / "pair"), describe(REFERENCE / "pictures" / name)
    assert model.tower == replace(twin.tower, dtype="f32", weight_bytes=model.tower.weight_bytes)
    assert_same_tower(model, name)

    config, expected = (load_manifest(each.source).config for each in (model, twin))
    for key in config.keys() - {"text_config", "vision_config", "image_processor"}:
        assert config[key] == expected[key], key
    for key in config["image_processor"].keys() - {"do_normalize"}:
        assert config["image_processor"][key] == expected["image_processor"][key], key
    for layer, other in zip(model.architecture.layers, twin.architecture.layers, strict=True):
        if name != "idefics3":  # whose pairs are interleaved in GGUF
            assert getattr(layer.mixer, "rope", None) == getattr(other.mixer, "rope", None)


@pytest.mark.parametrize(("stored_type", "tolerance"), [("F16", 1e-6), ("BF16", 0), ("Q8_0", 0.005)])
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5"])
def test_each_precision(tmp_path, name, stored_type, tolerance):
    halved = {key: each.astype("f2") for key, each in pair_tensors(name, "mmproj").items() if each.ndim == 4}
    write_mmproj(tmp_path / "mmproj.gguf", name, tensors=halved, quantisation=GGMLQuantizationType[stored_type])
    model = describe(write_model(tmp_path / "model.gguf", name))
    assert model.tower.dtype == ("bf16" if stored_type == "BF16" else "f16")
    assert model.dtype == "f32"
    assert_same_tower(model, name, max(tolerance, 1e-6))


def test_early_files_swap_up_and_down_and_lack_the_placeholder(tmp_path):
    tensors = pair_tensors("gemma3", "mmproj")
    swapped = {name.replace("_up", "_down"): each for name, each in tensors.items() if "_up" in name}
    swapped |= {name.replace("_down", "_up"): each for name, each in tensors.items() if "_down" in name}
    write_mmproj(tmp_path / "mmproj.gguf", "gemma3", tensors=swapped)
    tokens = ["<pad>", "<start_of_image>", "<end_of_image>"]
    model = describe(write_model(tmp_path / "model.gguf", "gemma3", {"tokenizer.ggml.tokens": tokens}))
    assert_same_tower(model, "gemma3")


@pytest.mark.parametrize(
    ("model", "towers", "taken"),
    [
        ("M-9B-UD-Q4_K_XL", ["mmproj-Q8_0", "mmproj-F32", "mmproj-BF16", "mmproj-F16"], [3, 2, 1, 0]),
        ("Q8_0/M-9B-Q8_0-00001-of-00002", ["mmproj-F16", "Q8_0/mmproj-Q8_0"], [1, 0]),
        ("gemma-3-4b-it-q4_0", ["mmproj-model-f16-12B", "mmproj-model-f16-4B"], [1]),
        ("gemma-3-4b-it.Q8_0", ["mmproj-medgemma-4b-it-f16", "mmproj-f16", "gemma-3-4b-it.mmproj-Q8_0"], [2, 1]),
        ("gemma-3-4b-it-Q8_0", ["mmproj-google_gemma-3-4b-it-f16", "gemma-3-4b-it-f16"], [0]),
    ],
)
def test_names_say_which_files_to_try(model, towers, taken):
    files = [f"{name}.gguf" for name in towers]
    assert mmproj_files_for(f"{model}.gguf", files) == [files[index] for index in taken]


WIDE = np.ones((96, 256), np.float32)
UNFIT = [
    ("gemma3", "gemma4", {}, {}, "another model .*projector is gemma4v"),
    ("idefics3", "idefics3", {}, {"mm.model.fc.weight": WIDE}, "another model .*96 wide"),
    ("qwen3_5", "qwen3_5", {"clip.vision.is_deepstack_layers": [True, False]}, {}, "another model .*deepstack"),
    ("gemma3", "gemma3", {"clip.projector_type": "pixtral"}, {}, "projector 'pixtral', which is not supported"),
    ("gemma3", "gemma3", {"clip.has_vision_encoder": None}, {}, "has no vision tower"),
    ("gemma3", "gemma3", {"clip.use_silu": True}, {}, "sets use_silu"),
    ("gemma3", "gemma3", {"clip.vision.block_count": 1}, {}, "layers.1.* do not call for"),
    ("gemma3", "gemma3", {}, {"v.post_ln.bias": None}, "has no tensor .*post_layernorm.bias"),
    ("gemma3", "gemma3", {}, {"v.class_embd": WIDE}, "has the tensor v.class_embd"),
    ("qwen3_5", "qwen3_5", {}, {"v.patch_embd.weight.1": None}, r"has no tensor .*weight\.1"),
]


@pytest.mark.parametrize(("name", "tower", "metadata", "tensors", "cause"), UNFIT, ids=[case[-1] for case in UNFIT])
def test_a_file_that_does_not_fit_is_passed_over_or_if_named_refused(
    tmp_path, caplog, name, tower, metadata, tensors, cause
):
    file = write_model(tmp_path / "model.gguf", name)
    mmproj = write_mmproj(tmp_path / "mmproj.gguf", tower, metadata, tensors)
    model = describe(file)
    assert replace(model, tower_problem="") == describe(file, mmproj="off")
    assert model.tower_problem in caplog.text
    assert bool(model.tower_problem) == ("another model" not in cause)
    with pytest.raises(ModelError, match=cause) as refusal:
        describe(file, mmproj=str(mmproj))
    assert str(mmproj) in str(refusal.value)
    assert "config.json" not in str(refusal.value)


def test_a_text_model_of_the_same_width_does_not_take_the_tower(tmp_path):
    write_mmproj(tmp_path / "mmproj.gguf", "idefics3")
    assert describe(write_gguf(tmp_path / "llama.gguf")).tower is None


def test_what_cannot_be_an_mmproj_is_named(tmp_path):
    file = write_pair(tmp_path / "pair", "idefics3")
    with pytest.raises(ModelError, match="is not a vision projector"):
        describe(file, mmproj=str(file))
    with pytest.raises(ModelError, match=r"absent\.gguf does not exist"):
        describe(file, mmproj="absent.gguf")
    with pytest.raises(InvalidRequestError, match="is for GGUF models"):
        describe(REFERENCE / "pictures" / "idefics3", mmproj=str(file.with_name("mmproj-F32.gguf")))


def test_the_file_is_pinned_and_part_of_the_version(tmp_path):
    file = write_model(tmp_path / "F32" / "model-F32.gguf", "gemma3")
    text = describe(file)
    assert text.version == f"{pin(str(file)).version}/f32"
    write_mmproj(tmp_path / "mmproj-F32.gguf", "gemma3", tensors={"a.conv1d.weight": WIDE})
    first = describe(file)
    StateFile(tmp_path, 1).save(ModelList((ServedModel(ServeOptions(str(file)), PinnedModel.of(first)),)))
    [served] = StateFile(tmp_path, 1).models

    better = write_mmproj(tmp_path / "mmproj-F16.gguf", "gemma3")
    second = describe(file)
    assert second.source.mmproj.location == str(better)
    assert describe(file, served.pinned) == first == describe(file, mmproj="mmproj-F32.gguf")
    assert len({text.version, first.version, second.version}) == 3
    models = text, first, second
    assert len({ConvertedWeights(model.source, "f32", 1).folder for model in models}) == 1
    assert len({ConvertedWeights(model.source, "tower-f32", 1).folder for model in models}) == 3

    (tmp_path / "mmproj-F32.gguf").unlink()
    assert describe(file, served.pinned) == second


class FromBroker:
    """A broker whose files the worker cannot see."""

    def __init__(self, source):
        server = CheckpointResolver().weight_source(source)
        self._manifest = server.read(None, 0, 0)
        tensors = self.manifest().tensors.values()
        self._bytes = {(each.file, each.start): server.read(each.file, each.start, each.end) for each in tensors}

    def manifest(self):
        return msgspec.json.decode(self._manifest, type=Manifest)

    def stream(self, name, start, end):
        while start < end:
            yield self._bytes[name, start]
            start += len(self._bytes[name, start])


def test_a_worker_gets_each_tower_from_the_broker(tmp_path, monkeypatch):
    """The files have one name, in different folders."""
    file = write_model(tmp_path / "files" / "m.gguf", "qwen3_5")
    brokers = {}
    for value in (1, 2):
        bias = {"mm.2.bias": np.full(64, value, np.float32)}
        mmproj = write_mmproj(tmp_path / "files" / str(value) / "m.gguf", "qwen3_5", tensors=bias)
        source = describe(file, mmproj=str(mmproj)).source
        brokers[value] = source, FromBroker(source)
    shutil.rmtree(tmp_path / "files")
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path / "worker"))
    for value, (source, broker) in brokers.items():
        assert set(tower_values(source, broker)["visual.merger.linear_fc2.bias"]) == {value}
    assert [(entry.model, entry.version) for entry in cache_entries()] == [(str(file), source.version[:40])]


def test_pull_adds_the_tower_and_then_no_network_is_needed(tmp_path, monkeypatch):
    write_pair(tmp_path / "repository", "qwen3_5")
    with Hub(tmp_path / "huggingface", tmp_path / "repository") as hub:
        hub.serve_this_process(monkeypatch)
        pull(OPEN, mmproj="off")
        [before] = cache_entries()
        hub.sent.clear()
        pull(OPEN)
        assert sum(hub.sent) < 1.05 * len(hub.files["mmproj-F32.gguf"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = describe(OPEN)
    assert model.source.mmproj.location == f"{OPEN}:mmproj-F32.gguf"
    assert describe(OPEN, mmproj=f"{OPEN}:mmproj-F32.gguf") == model
    assert Checkpoint(model.source, lambda _: None).has(load_manifest(model.source).tensors)
    assert_same_tower(model, "qwen3_5")
    assert [entry.folder for entry in cache_entries() if entry.model.startswith(OPEN)] == [before.folder]
    remove(OPEN)
    assert not before.folder.exists()


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """For each, the arguments of `add_tower`."""
    found = []
    for name in PAIRS:
        file = write_pair(tmp_path_factory.mktemp("pair"), name)
        text = open_container(pin(str(file)))
        source = replace(text.repository.source, mmproj=pin(str(file.with_name("mmproj-F32.gguf"))))
        header = header_of(open_repository(source.mmproj), "mmproj-F32.gguf")
        found.append((source, text.manifest(), text.metadata(), header))
    return found


odd_scalars = st.sampled_from([0, 1, -1, 3, 4096, 2**32 - 1, 0.0, -1.5, 1e300, True, "", "x"])


@settings(max_examples=100)
@given(st.data(), st.none() | odd_scalars | st.lists(odd_scalars, max_size=4))
def test_any_value_of_any_key_gives_a_tower_or_one_error(pairs, data, value):
    source, text, text_metadata, header = pairs[data.draw(st.integers(0, len(pairs) - 1))]
    key = data.draw(st.sampled_from(list(header.metadata)))
    metadata = {name: each for name, each in (header.metadata | {key: value}).items() if each is not None}
    try:
        assert add_tower(source, text, text_metadata, Header(metadata, header.tensors)).tower()
    except ModelError as error:
        assert source.mmproj.location in str(error) or "vision tower's rope" in str(error)
