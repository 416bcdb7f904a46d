"""What a GGUF file is taken to mean, and why one is refused."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardctl.shared.checkpoint.gguf.architecture import share
from shardctl.shared.checkpoint.gguf.header import Header, header_of
from shardctl.shared.checkpoint.gguf.translation import translate
from shardctl.shared.checkpoint.sources import open_container, open_repository, pin
from shardctl.shared.errors import ModelError
from tests.gguf_files import RECORDS, tensors_of, write_gguf

ONES = np.ones(64, np.float32)


def manifest_of(path):
    return open_container(pin(str(path))).manifest()


REFUSED = [
    ("llama", {"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7', which is not supported.*gemma4.*qwen35"),
    ("llama", {"general.type": "adapter"}, {}, "is a LoRA adapter, not a model"),
    ("llama", {"general.type": "mmproj"}, {}, r"\(mmproj\), not a model"),
    ("llama", {"general.architecture": "clip"}, {}, r"\(mmproj\), not a model"),
    ("llama", {"general.type": "imatrix"}, {}, "'imatrix', not a model"),
    ("llama", {"prism.hadamard.version": 1}, {}, "Hadamard"),
    ("llama", {"llama.block_count": None}, {}, "has no 'block_count'"),
    ("llama", {"llama.block_count": 2**31 - 1}, {}, "sets block_count to 2147483647"),
    ("llama", {"llama.nextn_predict_layers": -(2**31)}, {}, "sets nextn_predict_layers to -2147483648"),
    ("llama", {"llama.block_count": 5}, {}, "no tensor for the mixer_norm.weight of layer 4"),
    ("llama", {"llama.block_count": 3}, {}, "has the tensor blk.3."),
    ("llama", {"llama.context_length": "long"}, {}, "context_length is 'long'"),
    ("llama", {"llama.rope.freq_base": math.nan}, {}, "the number nan"),
    ("llama", {"llama.attention.causal": False}, {}, "sets attention.causal to False"),
    ("llama", {"llama.attention.scale": 0.5}, {}, "sets attention.scale to 0.5"),
    ("llama", {"llama.hidden_activation": "relu"}, {}, "sets hidden_activation to 'relu'"),
    ("llama", {"llama.feed_forward_length": 64}, {}, r"blk.0.ffn_gate.weight .* \(96, 64\).* \(64, 64\)"),
    ("llama", {}, {"token_embd.weight": None}, "no tensor token_embd.weight"),
    ("llama", {}, {"blk.1.attn_v.weight": None}, "no tensor for the value.weight of layer 1"),
    ("llama", {}, {"blk.1.ffn_up.scale": ONES}, "has the tensor blk.1.ffn_up.scale, which is not supported"),
    ("llama", {}, {"rope_freqs.weight": ONES}, "needs 8 short and long factors"),
    ("qwen2", {}, {"blk.1.attn_output.bias": ONES}, "has the tensor blk.1.attn_output.bias"),
    ("qwen2-yarn", {"qwen2.rope.scaling.type": "ntk"}, {}, "sets rope.scaling.type to 'ntk'"),
    ("granite", {"granite.rope.scaling.finetuned": False}, {}, "sets rope.scaling.finetuned"),
    ("mixtral", {"llama.expert_count": 2**30}, {}, "sets expert_count"),
    ("gemma4_text", {}, {"rope_freqs.weight": 2 * ONES[:16]}, "rope_freqs.weight does more"),
    ("gemma4_text", {}, {"blk.5.attn_q.scale": ONES}, "has the tensor blk.5.attn_q.scale"),
    ("gemma4_text", {}, {"blk.1.attn_k.scale": ONES}, "has the tensor blk.1.attn_k.scale"),
    ("deepseek_v3", {"deepseek2.expert_gating_func": 1}, {}, "sets expert_gating_func to 1"),
    ("deepseek_v3", {}, dict.fromkeys(f"blk.{layer}.exp_probs_b.bias" for layer in range(4)), "DeepSeek V2"),
    ("qwen3_5_text", {"qwen35.ssm.inner_size": 192}, {}, "192 rows"),
]


@pytest.mark.parametrize(("name", "metadata", "tensors", "cause"), REFUSED, ids=[case[-1] for case in REFUSED])
def test_a_file_that_cannot_run_is_refused_with_its_cause(tmp_path, name, metadata, tensors, cause):
    file = write_gguf(tmp_path / "model.gguf", name, metadata, tensors)
    with pytest.raises(ModelError, match=cause) as refusal:
        manifest_of(file)
    assert str(file) in str(refusal.value)
    assert "config.json" not in str(refusal.value)


def test_layers_that_predict_further_tokens_are_left_out(tmp_path):
    plain = manifest_of(write_gguf(tmp_path / "plain.gguf", "glm4_moe"))
    metadata = {"glm4moe.block_count": 5, "glm4moe.nextn_predict_layers": 1}
    tensors = {"blk.4.attn_norm.weight": ONES, "blk.4.nextn.enorm.weight": ONES}
    longer = manifest_of(write_gguf(tmp_path / "longer.gguf", "glm4_moe", metadata, tensors))
    assert (longer.config, longer.tensors.keys()) == (plain.config, plain.tensors.keys())


def test_keys_and_values_that_a_layer_never_uses_are_left_out(tmp_path):
    spare = {f"blk.5.attn_{part}.weight": tensors_of("gemma4_text")[f"blk.2.attn_{part}.weight"] for part in "kv"}
    plain = manifest_of(write_gguf(tmp_path / "plain.gguf", "gemma4_text"))
    larger = manifest_of(write_gguf(tmp_path / "larger.gguf", "gemma4_text", tensors=spare))
    assert (larger.config, larger.tensors.keys()) == (plain.config, plain.tensors.keys())


def test_what_older_files_leave_out(tmp_path):
    older = write_gguf(tmp_path / "older.gguf", "gpt_oss", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert not manifest_of(older).architecture().layers[0].mixer.rope.truncated
    flat = {f"blk.{layer}.ffn_gate_inp_shexp.weight": ONES for layer in range(4)}
    manifest = manifest_of(write_gguf(tmp_path / "flat.gguf", "qwen3_5_moe_text", tensors=flat))
    assert manifest.find("model.layers.0.mlp.shared_expert_gate.weight").shape == (1, 64)


def test_gemma_3_27b_is_known_by_its_layers(tmp_path):
    first = {name: values for name, values in tensors_of("gemma3_text").items() if name.startswith("blk.0.")}
    tensors = {name.replace(".0.", f".{layer}."): values for layer in range(62) for name, values in first.items()}
    file = write_gguf(tmp_path / "27b.gguf", "gemma3_text", {"gemma3.block_count": 62}, tensors)
    mixers = [layer.mixer for layer in manifest_of(file).architecture().layers]
    assert {mixer.scale for mixer in mixers} == {(64 / 4) ** -0.5}
    assert [layer for layer, mixer in enumerate(mixers) if mixer.window is None] == list(range(5, 62, 6))


def test_a_share_gives_its_part_back():
    assert all(int(whole * share(part, whole)) == part for whole in range(1, 200) for part in range(whole + 1))


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    """For each file: its source, its header and its bytes."""
    found = []
    for name in RECORDS:
        file = write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf", name)
        source = pin(str(file))
        found.append((source, header_of(open_repository(source), file.name), file.read_bytes()))
    return found


odd_scalars = st.sampled_from([None, 0, 1, -1, 3, 4096, 2**32 - 1, 2**64 - 1, 0.0, -1.5, 1e-45, 1e300, True, "", "x"])


@settings(max_examples=150)
@given(st.data(), odd_scalars | st.lists(odd_scalars.filter(lambda value: value is not None), max_size=6))
def test_any_value_of_any_key_gives_a_model_or_one_error(headers, data, value):
    source, header, content = headers[data.draw(st.integers(0, len(headers) - 1))]
    key = data.draw(st.sampled_from([key for key in header.metadata if not key.startswith("tokenizer.")]))
    metadata = {name: each for name, each in (header.metadata | {key: value}).items() if each is not None}
    try:
        manifest = translate(source, Header(metadata, header.tensors), lambda info: content[info.start : info.end])
    except ModelError as error:
        assert source.location in str(error)
    else:
        assert manifest.architecture().layer_count > 0
