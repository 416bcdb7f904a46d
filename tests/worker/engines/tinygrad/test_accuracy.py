"""Whole models through each size of batch, since each has kernels of its own. Most need `--device`."""

import json

import numpy as np
import pytest

from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES
from tests.exhaustive import exhaustive, needs_device
from tests.ggml import random_blocks
from tests.gguf_files import tensors_of, write_gguf
from tests.models import CHECKPOINTS, REFERENCE, TINY, TOLERANCE, describe, tiny_case
from tests.worker.engines.pipeline import Pipeline, log_softmax, some_tokens
from tests.worker.engines.test_references import CONVERTED, ROUNDED_TOLERANCE

on_the_card = pytest.mark.parametrize("device", ["CUDA"], indirect=True)

# For each way through the kernels: the streams, and the tokens of each in a step after the prompts.
BATCHES = {"one row": (1, 1), "a few streams": (5, 1), "drafts": (2, 3), "many streams": (32, 1), "prompts": (6, 16)}


def errors_by_batch(model, device, case):
    """The worst difference from the case's logprobs. Streams lag behind their neighbours, so rows differ."""
    tokens = case["prompt_ids"] + case["tokens"]
    first = len(case["prompt_ids"]) - 1
    worst = {}
    with Pipeline(model, engine="tinygrad", device=device) as pipeline:
        for name, (streams, length) in BATCHES.items():
            starts = {handle: first - handle % 8 for handle in range(streams)}
            for handle, start in starts.items():
                pipeline.prefill(handle, tokens[:start])
            errors = []
            while starts[0] + length < len(tokens):
                positions = [start + offset for start in starts.values() for offset in range(length)]
                rows = [row for row, position in enumerate(positions) if position >= first][:64]
                logits = pipeline.step({handle: tokens[at : at + length] for handle, at in starts.items()}, rows)
                for row, values in zip(rows, logits, strict=True):
                    expected = case["logprobs"][positions[row] - first]
                    errors.append(abs(log_softmax(values)[tokens[positions[row] + 1]] - expected))
                starts = {handle: start + length for handle, start in starts.items()}
            worst[name] = np.max(errors)
            for handle in starts:
                pipeline.each("free", handle)
    return worst


def assert_within(tolerance, model, device, case):
    errors = errors_by_batch(model, device, case)
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}


@exhaustive
@pytest.mark.parametrize("device", ["CPU"], indirect=True)
def test_the_batches_follow_a_reference_and_notice_another_model(device):
    model = describe(TINY, "f32", kv_tokens=4096)
    assert_within(TOLERANCE, model, device, tiny_case())
    assert min(errors_by_batch(model, device, tiny_case("qwen2")).values()) > ROUNDED_TOLERANCE


@needs_device
@on_the_card
@pytest.mark.parametrize("dtype", ["f32", "auto"])
@pytest.mark.parametrize("family", CHECKPOINTS)
def test_each_family(device, family, dtype):
    model = describe(REFERENCE / "tiny" / family, dtype, kv_tokens=4096)
    assert_within(TOLERANCE if dtype == "f32" else ROUNDED_TOLERANCE, model, device, tiny_case(family))


@needs_device
@on_the_card
@pytest.mark.parametrize("dtype", ["f16", "bf16", "q8"])
def test_each_dtype(device, dtype):
    assert_within(ROUNDED_TOLERANCE, describe(TINY, dtype, kv_tokens=4096), device, tiny_case())


@needs_device
@on_the_card
@pytest.mark.parametrize("name", CONVERTED)
def test_checkpoints_from_the_mlx_converter(device, name):
    folder = REFERENCE / "mlx" / name
    case = json.loads((folder / "expected.json").read_text())
    assert_within(ROUNDED_TOLERANCE, describe(folder, "auto", kv_tokens=4096), device, case)


@needs_device
@on_the_card
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_each_ggml_type_gives_what_its_weights_do_as_floats(device, name, tmp_path):
    file = wide_llama(tmp_path / "model.gguf", name)
    tokens = some_tokens(64)
    with Pipeline(describe(file, "f32"), engine="tinygrad", device=device) as floats:
        logits = floats.feed(0, tokens)
    assert logits.std() > 0.5, "or any weights would pass"
    logprobs = [log_softmax(logits[position - 1])[tokens[position]] for position in range(48, 64)]
    case = {"prompt_ids": tokens[:48], "tokens": tokens[48:], "logprobs": logprobs}
    packed = describe(file, "auto", kv_tokens=4096)
    assert packed.kept_encodings >= {name}
    assert_within(ROUNDED_TOLERANCE, packed, device, case)


def wide_llama(path, name):
    """One layer with random blocks of that type. The tiny checkpoints are narrower than a block of 256."""
    modules = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    rows = {"token_embd": 288, "output": 288} | {f"blk.0.{module}": 256 for module in modules}
    tensors = dict.fromkeys(tensors_of("llama"))
    for seed, (module, count) in enumerate(rows.items()):
        tensors[f"{module}.weight"] = name, random_blocks(name, count, 256, seed, largest=0.2)
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{norm}.weight"] = np.ones(256, np.float32)
    sizes = {"block_count": 1, "embedding_length": 256, "feed_forward_length": 256, "attention.head_count_kv": 4}
    sizes |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), 64)
    return write_gguf(path, metadata={f"llama.{key}": size for key, size in sizes.items()}, tensors=tensors)
