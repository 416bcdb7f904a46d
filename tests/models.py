"""The checkpoints that tests run, and what transformers makes of them."""

import json
from pathlib import Path

from msgspec.structs import replace

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.models.architecture import LayerList
from shardctl.shared.models.families import families, read_architecture
from shardctl.shared.protocol.options import ServeOptions

REFERENCE = Path(__file__).parent / "reference"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = str(REFERENCE / "tiny" / "llama")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY_EMBEDDER = str(REFERENCE / "embeddings" / "xlm-roberta")
TINY_RERANKER = str(REFERENCE / "embeddings" / "xlm-roberta-reranker")
TINY_DECODER_EMBEDDER = str(REFERENCE / "embeddings" / "qwen3-embedding")
TOLERANCE = 0.05
# The generating ones that every engine runs, and those that only mlx does.
FAMILIES = [name for name, family in families().items() if not (family.delegated_to or family.is_encoder)]
# Every tiny checkpoint: one for each family, and some more.
CHECKPOINTS = [*FAMILIES, "llama_biased", "gemma4_experts"]
DELEGATED_FAMILIES = [name for name, family in families().items() if family.delegated_to]
# Like Qwen3.5's, it opens the thinking in the generation prompt, and leaves it out of past answers.
REWRITING_TEMPLATE = r"""
{%- for m in messages %}{{ '[' + m.role + ']\n' + m.content + '\n' }}{% endfor %}
{{- '[assistant]\n<think>\n' + ('\n</think>\n\n' if enable_thinking is false else '') }}"""


def llama_shaped(layers, hidden, heads, kv_heads, head_dim, width, vocabulary, context):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width, "vocab_size": vocabulary}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return read_architecture({"model_type": "llama", "max_position_embeddings": context} | sizes)


def with_layers(model, layers, **changes):
    return replace(model, architecture=replace(model.architecture, layer_list=LayerList.of(layers), **changes))


def smol_cases():
    return [json.loads(line) for line in (REFERENCE / "smollm2-135m-instruct.jsonl").read_text("utf-8").splitlines()]


def tiny_case(family="llama"):
    return json.loads((REFERENCE / "tiny" / family / "expected.json").read_text())


def embedding_cases(model):
    """What sentence-transformers gives: see reference/make_embeddings.py. The last text was cut to the context."""
    lines = (REFERENCE / "embeddings" / f"{Path(model).name}.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def allowed_cuts(model):
    architecture = model.architecture
    return tuple(cut for cut in range(1, architecture.layer_count) if cut not in architecture.forbidden_cuts)


def describe(name, dtype, context=256, kv_tokens=1024):
    model = CheckpointResolver().describe(ServeOptions(str(name), dtype=dtype, context=context))
    return replace(model, kv_tokens=kv_tokens)
