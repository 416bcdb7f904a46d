"""The checkpoints that tests run, and what transformers makes of them."""

import json
from pathlib import Path

from msgspec.structs import replace

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.protocol.options import ServeOptions

REFERENCE = Path(__file__).parent / "reference"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = str(REFERENCE / "tiny" / "llama")
TOLERANCE = 0.05


def smol_cases():
    return [json.loads(line) for line in (REFERENCE / "smollm2-135m-instruct.jsonl").read_text("utf-8").splitlines()]


def tiny_case(family="llama"):
    return json.loads((REFERENCE / "tiny" / family / "expected.json").read_text())


def describe(name, dtype, context=256, kv_tokens=1024):
    model = CheckpointResolver().describe(ServeOptions(str(name), dtype=dtype, context=context))
    return replace(model, kv_tokens=kv_tokens)
