"""The engines for GPUs give PEFT's logits with an adapter, over every format of weights."""

import gguf
import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose

from tests.adapters import PROMPT, adapter_tensors, peft_logits, with_adapter, write_adapter
from tests.engines import need
from tests.exhaustive import exhaustive, matrix, quick_among
from tests.gguf_files import write_gguf
from tests.models import CHECKPOINTS, REFERENCE, TINY, TOLERANCE, describe
from tests.worker.engines.cpu.test_adapters import adapted, last_logits
from tests.worker.engines.pipeline import Pipeline


@pytest.fixture(params=quick_among(["mlx", "tinygrad"], ["mlx"]))
def engine(request):
    return need(request.param)


@matrix(
    ("name", "engine_name"),
    [(name, engine) for engine in ("mlx", "tinygrad") for name in CHECKPOINTS],
    quick=[*((name, "mlx") for name in CHECKPOINTS), ("llama", "tinygrad")],
)
def test_each_family_gives_the_logits_of_peft(name, engine_name, tmp_path):
    assert_allclose(last_logits(adapted(tmp_path, name), engine=need(engine_name)), peft_logits(name), atol=TOLERANCE)


@exhaustive
@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3_5_moe_text", "glm4_moe_lite", "gemma4_experts"])
def test_two_ranks_of_mlx(name, tmp_path):
    with Pipeline(adapted(tmp_path, name), ranks=2, engine=need("mlx")) as pipeline:
        assert_allclose(pipeline.feed(0, PROMPT.tolist())[-1], peft_logits(name), atol=TOLERANCE)


@matrix("dtype", ["bf16", "f16", "q8"])
def test_converted_weights_are_near_peft_and_the_base_is_not(engine, dtype, tmp_path):
    model = adapted(tmp_path, "llama", dtype)
    error, without = (
        np.abs(last_logits(each, engine=engine) - peft_logits()).mean()
        for each in (model, replace(model, adapter=None))
    )
    assert error < without / 5


def mixed_gguf(folder):
    """Its values are in another type than its queries and keys."""
    types = gguf.GGMLQuantizationType
    return write_gguf(folder / "model.gguf", quantisation=lambda name: types.Q4_0 if "attn_v" in name else types.Q8_0)


@matrix("make_base", [mixed_gguf, lambda _: REFERENCE / "mlx" / "llama-4bit"], ids=["gguf", "mlx"])
def test_packed_weights_agree_with_their_floats_on_the_cpu_engine(engine, make_base, tmp_path):
    base = make_base(tmp_path)
    packed, floats = (adapted(tmp_path, "llama", dtype, base) for dtype in ("auto", "f32"))
    assert_allclose(last_logits(packed, engine=engine), last_logits(floats), atol=TOLERANCE)


def test_an_adapter_of_rank_one_for_a_few_modules(engine, tmp_path):
    tensors = {
        name: np.ascontiguousarray(values[:1] if "lora_A" in name else values[:, :1])
        for name, values in adapter_tensors().items()
        if ".2.self_attn.v_proj" in name or ".0.mlp.up_proj" in name
    }
    base = describe(TINY, "f32")
    model = with_adapter(base, write_adapter(tmp_path, tensors=tensors, r=1))
    expected = last_logits(model)
    assert np.abs(expected - last_logits(base)).max() > 4 * TOLERANCE
    assert_allclose(last_logits(model, engine=engine), expected, atol=TOLERANCE)
