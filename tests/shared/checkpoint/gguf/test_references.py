"""The ways to name a GGUF model, here and on the Hub."""

import json

import pytest
from huggingface_hub import constants

from shardctl.cli.commands.cache import cache_entries, remove
from shardctl.cli.commands.weights import pull
from shardctl.client.loading import canonical_model_name
from shardctl.shared.checkpoint.gguf.file_names import choose_model
from shardctl.shared.checkpoint.sources import load_manifest, open_container, pin
from shardctl.shared.errors import InvalidRequestError, ModelError, ModelNotFoundError
from shardctl.shared.models.aliases import full_name
from shardctl.shared.models.references import is_surely_a_model
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.gguf_files import tensors_of, write_gguf
from tests.hub import OPEN, Hub

PUBLISHED = [
    "config.json", "imatrix_unsloth.gguf", "mmproj-F16.gguf", "mtp-Model-Q8_0.gguf", "Model-3B-Q4_K.gguf",
    "Model-3B-Q4_K_M.gguf", "Model-3B-UD-Q4_K_M.gguf", "Model-3B-UD-Q4_K_XL.gguf", "Model-3B.IQ4_XS-imatrix.gguf",
    "model_3b_q4_0.gguf", "Q8_0/Model-3B-Q8_0-00001-of-00002.gguf", "Q8_0/Model-3B-Q8_0-00002-of-00002.gguf",
    "BF16/model-00001-of-00001.gguf", "m-q6_k.gguf", "m-q6_k-00001-of-00002.gguf", "m-q6_k-00002-of-00002.gguf",
    "a-Q5_K_M.gguf", "b-Q5_K_M.gguf", "m-Q2_K-00001-of-00003.gguf",
]  # fmt: skip


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path / "home"))


@pytest.mark.parametrize(
    ("wanted", "file"),
    [
        ("Q4_K", "Model-3B-Q4_K.gguf"),
        ("q4_k_m", "Model-3B-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "Model-3B-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "Model-3B-UD-Q4_K_XL.gguf"),
        ("IQ4_XS", "Model-3B.IQ4_XS-imatrix.gguf"),
        ("Q4_0", "model_3b_q4_0.gguf"),
        ("Q8_0", "Q8_0/Model-3B-Q8_0-00001-of-00002.gguf"),
        ("model-3b-q8_0-00002-of-00002.gguf", "Q8_0/Model-3B-Q8_0-00001-of-00002.gguf"),
        ("bf16", "BF16/model-00001-of-00001.gguf"),
        ("Q6_K", "m-q6_k.gguf"),
        ("b-Q5_K_M.gguf", "b-Q5_K_M.gguf"),
    ],
)
def test_a_quantisation_or_a_name_chooses_its_file(wanted, file):
    assert choose_model("a/b", PUBLISHED, wanted) == file


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (None, "several GGUF models: BF16, Q4_K, Q4_K_M, UD-Q4_K_M, UD-Q4_K_XL, IQ4_XS, Q8_0, a-Q5.* a/b:Q4_K_M.$"),
        ("F16", "a/b has no F16. It has BF16, Q4_K, "),
        ("Q4", "a/b has no Q4. "),
        ("Q5_K_M", "several GGUF models: a-Q5_K_M.gguf, b-Q5_K_M.gguf. Name one, as in a/b:a-Q5_K_M.gguf"),
        ("Q2_K", "split into 3 parts, and lacks m-Q2_K-00002-of-00003.gguf, and 1 more"),
    ],
)
def test_a_choice_that_is_not_clear_lists_what_there_is(wanted, message):
    with pytest.raises(ModelError, match=message):
        choose_model("a/b", PUBLISHED, wanted)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b:latest", "a/b"),
        ("a/b:q4_k_m", "a/b:Q4_K_M"),
        ("huggingface.co/a/b:Q4_K_M", "a/b:Q4_K_M"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "a/b:Q8_0"),
        ("https://huggingface.co/a/b/blob/main/config.json", "a/b"),
        ("https://huggingface.co/a/b/resolve/main/x/My%20m.gguf?download=true", "a/b:x/My m.gguf"),
        ("https://huggingface.co/a/b/blob/v2/m.gguf", "https://huggingface.co/a/b/blob/v2/m.gguf"),
        ("/a/b:c", "/a/b:c"),
    ],
)
def test_every_spelling_has_one_name(typed, name):
    assert full_name(typed) == full_name(name) == name


@pytest.mark.parametrize("prompt", ["./m.gguf", "hf.co/a/b:Q8_0"])
def test_a_model_is_not_taken_for_a_prompt(prompt):
    assert is_surely_a_model(prompt)
    assert not is_surely_a_model(f"What is {prompt}")


def test_every_local_reference_pins_the_first_part(tmp_path, monkeypatch):
    write_gguf(tmp_path / "models" / "F32" / "m-F32.gguf", split_max_tensors=20)
    write_gguf(tmp_path / "models" / "mmproj-F32.gguf", metadata={"general.type": "mmproj"})
    (tmp_path / "models" / "config.json").write_text("{}")
    first, second = sorted(tmp_path.glob("models/F32/*"))
    monkeypatch.chdir(tmp_path)
    source = pin(str(first))
    assert source.location == str(first)
    for name in (str(second), "models", "models/F32", "models:f32", f"models/F32/{first.name}"):
        assert pin(name) == pin(canonical_model_name(name)) == source
    assert {info.file for info in load_manifest(source).tensors.values()} == {first.name, second.name}

    first.write_bytes(first.read_bytes()[:-4] + bytes(4))
    assert pin("models").version != source.version
    first.rename("alone.gguf")
    with pytest.raises(ModelError, match=f"2 parts, and lacks {first.name}"):
        pin(str(second))
    with pytest.raises(ModelError, match=r"alone\.gguf says that it is one of 2 parts"):
        load_manifest(pin("alone.gguf"))


def test_links_and_files_without_a_suffix(tmp_path):
    """As in the Hugging Face cache, and in Ollama's."""
    write_gguf(tmp_path / "m.gguf", split_max_tensors=20)
    for number, part in enumerate(sorted(tmp_path.glob("*.gguf"))):
        part.symlink_to(part.rename(tmp_path / f"blob{number}"))
    whole = write_gguf(tmp_path / "sha256-0")
    assert load_manifest(pin(canonical_model_name(str(part)))).config == load_manifest(pin(str(whole))).config


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.gguf", "The model file absent.gguf does not exist"),
        ("lora/absent.gguf", "The model file lora/absent.gguf does not exist"),
        ("~nobody-at-all/m.gguf", "does not exist"),
        ("page.gguf", "page.gguf is not a GGUF file"),
        ("lora/adapter_config.json", "is a file, and not a GGUF one"),
        ("lora", "lora is a LoRA adapter, not a model"),
        ("lora:Q8_0", "has no GGUF files, so it has no Q8_0"),
        ("https://example.invalid/m.gguf", "not the URL of a model on huggingface.co"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    (tmp_path / "lora" / "adapter_model.safetensors").write_text("")
    with pytest.raises(ModelError, match=cause):
        load_manifest(pin(name))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_gguf(tmp_path / "repository" / "F32" / "m-F32.gguf", split_max_tensors=15)
    write_gguf(tmp_path / "repository" / "m-Q8_0.gguf", "qwen2")
    with Hub(tmp_path / "huggingface", tmp_path / "repository") as started:
        started.serve_this_process(monkeypatch)
        yield started


def test_every_reference_to_the_hub_pins_the_first_part(hub):
    first, second = f"{OPEN}:F32/m-F32-00001-of-00003.gguf", "F32/m-F32-00002-of-00003.gguf"
    urls = [f"https://huggingface.co/{OPEN}/{path}/{second}" for path in ("blob/main", f"resolve/{hub.commit}")]
    for name in (f"{OPEN}:f32", f"hf.co/{OPEN}:F32", first, *urls):
        assert (pin(name).location, pin(name).version) == (first, hub.commit)
    with pytest.raises(ModelError, match=f"several GGUF models: F32, Q8_0. Name one, as in {OPEN}:F32"):
        pin(f"hf.co/{OPEN}")
    with pytest.raises(ModelNotFoundError, match="no such revision"):
        pin(f"https://huggingface.co/{OPEN}/blob/v2/{second}")
    with pytest.raises(InvalidRequestError, match="Leave out --revision"):
        pin(urls[1], "main")
    assert hub.sent == []


@pytest.mark.parametrize(("other", "location"), [("README.md", f"{OPEN}:m-Q8_0.gguf"), ("model.safetensors", OPEN)])
def test_a_repository_alone_means_its_safetensors_or_else_its_only_gguf(hub, other, location):
    hub.files = {"m-Q8_0.gguf": hub.files["m-Q8_0.gguf"], other: b""}
    hub.digests[other] = "0" * 40
    assert pin(OPEN).location == location


def test_only_the_headers_and_the_wanted_tensors_are_fetched_and_only_once(hub, monkeypatch):
    def start():
        checkpoint = Checkpoint(pin(f"{OPEN}:F32"), print)
        files = open_container(checkpoint.manifest.source).tokenizer_files()
        assert json.loads((files.folder / "tokenizer_config.json").read_text())["eos_token"] == "<eos>"
        checkpoint.fetch(name for name in checkpoint.manifest.tensors if ".layers.1." in name)
        return checkpoint["model.layers.1.mlp.up_proj.weight"].row_bytes().tobytes()

    assert start() == tensors_of("llama")["blk.1.ffn_up.weight"].tobytes()
    layer = sum(values.nbytes for name, values in tensors_of("llama").items() if name.startswith("blk.1."))
    assert layer < sum(hub.sent) < layer + 3 * 8192 + 100
    hub.sent.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (start(), hub.sent) == (tensors_of("llama")["blk.1.ffn_up.weight"].tobytes(), [])


def test_damaged_stored_metadata_is_fetched_again(hub, tmp_path):
    source = pin(f"{OPEN}:Q8_0")
    files = open_container(source).tokenizer_files()
    [stored] = tmp_path.rglob("metadata.bin")
    stored.write_bytes(stored.read_bytes().replace(b"<eos>", b"<end>"))
    assert open_container(source).tokenizer_files() == files


def test_pulled_models_are_removed_by_quantisation_or_all_together(hub):
    for quant in ("F32", "Q8_0"):
        pull(f"hf.co/{OPEN}:{quant}")
    remove(f"{OPEN}:f32")
    [left] = cache_entries()
    assert left.model == f"{OPEN}:m-Q8_0.gguf"
    assert left.fetched_bytes >= sum(values.nbytes for values in tensors_of("qwen2").values())
    remove(OPEN)
    assert cache_entries() == []
