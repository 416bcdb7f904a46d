"""How a model is described from its config and its list of tensors: its context, its size and its ranks."""

import json
import math

import gguf
import pytest

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.planning import explain, notes
from shardctl.broker.core.planning.plan import Machine
from shardctl.broker.core.planning.planner import place
from shardctl.broker.core.planning.shard_sizes import Workload, sizes_of
from shardctl.broker.models.resolver import describe_manifest, read_config_alone
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT
from shardctl.shared.models.spec import ShardSpec, Source
from shardctl.shared.models.support import Slicing
from shardctl.shared.protocol.options import ServeOptions
from shardctl.worker.weights.checkpoint import Checkpoint
from shardctl.worker.weights.layout import shard_weights
from tests.checkpoints import read_tensors
from tests.exhaustive import matrix
from tests.gguf_files import RECORDS, write_gguf
from tests.models import CHECKPOINTS, REFERENCE, describe

SOURCE = Source("m", "v")
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}
LLAMA |= {"intermediate_size": 512, "vocab_size": 1024, "tie_word_embeddings": True, "max_position_embeddings": 131_072}
LONGROPE = {"type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32}
BYTES = {"Q4_K": 144 / 256, "Q6_K": 210 / 256, "Q3_K": 110 / 256, "F16": 2, "F32": 4}
SQUARE = 256 * 256
NORMS = 2 * 256 * 4


def tiny_config(name):
    return json.loads((REFERENCE / "tiny" / name / "config.json").read_text())


def from_config(config, pinned=None, **options):
    return describe_manifest(Manifest(SOURCE, config, {}), ServeOptions("m", **options), pinned)


def mixed(usual, **types):
    """A Llama as a GGUF file lists it. Keywords give other types, as `v_proj_1` does to the values of layer 1."""
    shapes = {f"self_attn.{letter}_proj": (256, 256) for letter in "qkvo"}
    shapes |= {"mlp.gate_proj": (512, 256), "mlp.up_proj": (512, 256), "mlp.down_proj": (256, 512)}
    stored = {"model.embed_tokens.weight": (types.get("embedding", usual), (1024, 256))}
    for layer in range(2):
        for module, shape in shapes.items():
            stored[f"model.layers.{layer}.{module}.weight"] = types.get(f"{module.split('.')[1]}_{layer}", usual), shape
    tensors = {
        name: TensorInfo("file", dtype, shape, 0, int(math.prod(shape) * BYTES[dtype]))
        for name, (dtype, shape) in stored.items()
    }
    return describe_manifest(Manifest(SOURCE, LLAMA, tensors), ServeOptions("m"))


@pytest.mark.parametrize(
    ("config", "options", "context", "choices"),
    [
        ({}, {}, 32_768, (32_768, 16_384, 8192)),
        ({"max_position_embeddings": 12_000}, {}, 12_000, (12_000, 8192)),
        ({"max_position_embeddings": 8192}, {}, 8192, ()),
        ({"rope_scaling": LONGROPE, "original_max_position_embeddings": 4096}, {}, 4096, ()),
        ({}, {"context": 32_768}, 32_768, ()),
        ({}, {"kv_tokens": 20_000}, 20_000, ()),
    ],
)
def test_only_a_default_context_may_fall_back(config, options, context, choices):
    model = from_config(LLAMA | config, **options)
    assert (model.context, model.contexts) == (context, choices)


def test_a_model_that_is_remembered_with_the_former_default_context_gets_the_present_one():
    former = PinnedModel(SOURCE, "bf16", 8192, 16_384)
    assert from_config(LLAMA, former) == from_config(LLAMA)
    assert from_config(LLAMA, former, context=8192).context == 8192


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_config_alone_gives_the_size_of_the_tensors(name):
    folder = REFERENCE / "tiny" / name
    model = describe_manifest(read_config_alone(str(folder / "config.json")), ServeOptions("m", dtype="f32"))
    weights = sum(math.prod(shape) for _, shape, _ in read_tensors(folder).values())
    assert model.weight_bytes == pytest.approx(4 * weights, rel=0.03)
    assert read_config_alone(str(folder)) is None


def test_a_config_alone_tells_which_modules_are_quantised():
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    model = from_config(tiny_config("gpt_oss") | {"quantization_config": settings, "dtype": None})
    formats = [model.footprint.format_of(1, role).name for role in ("query", "expert_down")]
    assert (model.dtype, formats, model.footprint.embedding.name) == ("MXFP4", ["bf16", "MXFP4"], "bf16")


def test_each_tensor_counts_as_it_is_held_and_widened_types_are_told():
    model = mixed("Q4_K", embedding="Q6_K", v_proj_1="Q6_K", down_proj_1="Q3_K")
    assert (model.dtype, model.kept_encodings) == ("Q4_K", {"Q4_K", "Q6_K", "q8"})
    first, second = (layer.weights - NORMS for layer in ShardSpec(model, 0, 2).layer_sizes)
    assert first == 10 * SQUARE * BYTES["Q4_K"]
    assert second == SQUARE * (7 * BYTES["Q4_K"] + BYTES["Q6_K"] + 2 * 34 / 32)
    assert ShardSpec(model, 0, 1).embedding_bytes == 4 * SQUARE * BYTES["Q6_K"]
    assert "Q3_K" in notes.about(model) and "to q8 at load, from 56.3 kB to 139 kB" in notes.about(model)
    assert notes.about(mixed("Q4_K")) is None


def test_a_few_matrices_in_float32_do_not_widen_the_rest():
    assert mixed("F16", o_proj_0="F32").weight_bytes == mixed("F16").weight_bytes + 2 * SQUARE


def test_an_engine_that_holds_an_encoding_in_another_size_is_counted_so():
    model = mixed("Q4_K", embedding="Q6_K")
    other = Machine("other", 10**9, encoding_sizes=(("Q4_K", 1.0), ("Q5_K", 2.0)))
    assert other.shard(model, 0, 2).weight_bytes - model.weight_bytes == 20 * SQUARE * (1 - BYTES["Q4_K"])


def test_a_rank_whose_columns_cut_a_block_holds_them_packed():
    """Of the output's 256 columns each rank has 128. Those of `down` divide at a block's edge."""
    (layer,) = ShardSpec(mixed("Q4_K"), 0, 1, rank=1, ranks=2).layer_sizes
    assert layer.weights - NORMS == SQUARE * 5 * BYTES["Q4_K"]


def test_a_rank_whose_columns_cut_a_sub_block_holds_them_widened():
    format = mixed("Q4_K").footprint.embedding
    assert format.size(SQUARE, (), range(16, 48)) == SQUARE * 34 / 32


def test_a_step_reads_the_experts_that_its_rows_choose_and_the_shared_one():
    model = from_config(tiny_config("qwen3_5_moe_text"), dtype="f32")
    experts, hidden = model.architecture.layers[0].feed_forward, model.architecture.hidden
    unchosen = 3 * hidden * experts.width * (experts.count - experts.active)
    spec = ShardSpec(model, 0, 1)
    (layer,) = spec.layer_sizes
    one, many = (sizes_of(spec).layers_work(0, 1, Workload(rows, sampled=1, context=0)) for rows in (1, 256))
    assert one.bytes_read - layer.state_per_sequence == pytest.approx(layer.weights - 4 * unchosen)
    assert many.bytes_read - layer.state_per_sequence == pytest.approx(layer.weights)
    assert one.multiply_adds == pytest.approx(layer.weights / 4 - unchosen) == many.multiply_adds / 256


def test_a_step_reads_neither_a_layers_table_nor_past_its_window():
    model = from_config(tiny_config("gemma4_text"), dtype="f32")
    first = model.architecture.layers[0]
    spec = ShardSpec(model, 0, 1)
    (layer,) = spec.layer_sizes
    weights = layer.weights - 4 * first.embedding.vocabulary * first.embedding.width
    work = sizes_of(spec).layers_work(0, 1, Workload(rows=1, sampled=1, context=10_000))
    assert work.bytes_read == weights + first.mixer.window * layer.state_per_token


@pytest.mark.parametrize(
    ("name", "ranks", "cause"),
    [
        ("gemma4_text", 2, "layer_embedding block sets that limit: it cannot be divided"),
        ("llama", 16, "attention block sets that limit: each rank needs a key-value head"),
    ],
)
def test_too_many_ranks_are_refused_with_the_block_that_is_the_cause(name, ranks, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        from_config(tiny_config(name), tensor_parallel=ranks)


def test_layers_that_share_a_kv_cache_are_named_when_they_are_why_a_model_does_not_fit():
    model = describe(REFERENCE / "tiny" / "gemma4_text", "f32")
    first, end = model.architecture.forbidden_cuts[0] - 1, model.architecture.layer_count
    options = ServeOptions("m")

    def machines(memory):
        return [Machine(f"m{number}", memory) for number in range(end)]

    needed = ShardSpec(model, first, end).memory_bytes
    assert place(model, machines(needed), options) and not place(model, machines(needed - 1), options)
    assert f"Layers {first}-{end - 1} share a KV cache" in explain.shortfall(model, machines(needed - 1), options)


@matrix(
    ("name", "stored_type", "ranks"),
    [
        ("deepseek_v3", "Q4_0", 1),
        ("qwen3_moe", "Q5_1", 2),
        *((name, "Q5_0", 1) for name in CHECKPOINTS if name in RECORDS),
    ],
    quick=[("deepseek_v3", "Q4_0", 1), ("qwen3_moe", "Q5_1", 2), ("gemma4_text", "Q5_0", 1)],
)
def test_a_gguf_file_is_counted_as_its_weights_are_read(tmp_path, name, stored_type, ranks):
    file = write_gguf(tmp_path / "model.gguf", name, quantisation=gguf.GGMLQuantizationType[stored_type])
    model = describe(file, "auto")
    spec = ShardSpec(model, 0, model.architecture.layer_count, ranks - 1, ranks)
    groups = shard_weights(spec, Checkpoint(model.source, lambda _: None))
    held = 0
    for weight in (weight for name, group in groups.items() if name != "norm" for weight in group.values()):
        for part in weight.split(model.dtype):
            format = part.format(model.dtype)
            held += part.rows * part.columns * (BYTES_PER_WEIGHT.get(format) or format.bytes_per_weight)
    assert spec.weight_bytes == pytest.approx(held, rel=1e-4)


def test_an_engine_that_cannot_slice_a_block_is_named_with_it():
    model, options = from_config(tiny_config("qwen3_moe")), ServeOptions("m", tensor_parallel=2)
    slicing = Slicing(blocks=frozenset({"attention", "mlp"}))
    machines = [Machine(name, 10**9, engine="dense", slicing=slicing) for name in "ab"]
    assert "The dense engine cannot slice experts." in explain.departure(
        model, options, place(model, machines, options)
    )
