"""The checkpoints that both sides run, and the peer's conversions of them. Each is made once, when first needed."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.programs import made, run
from benchmarks.random_checkpoint import LLAMA_3_2_1B, QWEN3_30B_A3B, write_random_checkpoint
from shardctl.shared.checkpoint.sources import load_manifest, open_repository, pin
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.spec import Model, ShardSpec

SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TITLES = {"360m": "SmolLM2-360M", "1b": "1B shape", "moe": "MoE shape"}
PUBLISHED = {"135m": "HuggingFaceTB/SmolLM2-135M-Instruct", "360m": SMOL, "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
_RANDOM = {"1b": LLAMA_3_2_1B, "moe": QWEN3_30B_A3B}
GGUF_TYPES: dict[Dtype, str] = {"q4": "Q4_0", "q8": "Q8_0", "bf16": "BF16"}
TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Models:
    """The benchmark's models, by their keys in `PUBLISHED` and `_RANDOM`."""

    work: Path  # where those that have to be made are kept
    llama_cpp: Path  # what build-llama-cpp built
    converter_python: Path  # an interpreter that can run llama.cpp's converter

    def location(self, model: str) -> str:
        """What a user would give as `--model`."""
        return PUBLISHED.get(model) or str(self.folder(model))

    def folder(self, model: str) -> Path:
        if model in PUBLISHED:
            return _fetched(PUBLISHED[model], "model.safetensors", *TOKENIZER_FILES)
        shape = _RANDOM[model]
        return made(self.work / model, lambda folder: write_random_checkpoint(folder, shape, tokenizer_donor()))

    def gguf(self, model: str, dtype: Dtype) -> Path:
        def convert(target: Path) -> None:
            converter = self.llama_cpp / "source" / "convert_hf_to_gguf.py"
            run(self.converter_python, converter, self.folder(model), "--outtype", "bf16", "--outfile", target)

        def quantise(target: Path) -> None:
            quantiser = self.llama_cpp / "bin" / "llama-quantize"
            run(quantiser, "--pure", self.gguf(model, "bf16"), target, GGUF_TYPES[dtype])

        return made(self.work / f"{model}-{GGUF_TYPES[dtype]}.gguf", convert if dtype == "bf16" else quantise)


def streamed_bytes(location: str, dtype: Dtype) -> int:
    """The weights that one decoded token reads."""
    source = pin(location)
    architecture = load_manifest(source).architecture()
    model = Model(source, architecture, dtype, context=0, kv_tokens=0)
    return ShardSpec(model, 0, architecture.layer_count).streamed_bytes


def tokenizer_donor() -> Path:
    return _fetched(SMOL, *TOKENIZER_FILES)


def _fetched(name: str, *files: str) -> Path:
    repository = open_repository(pin(name))
    first, *_ = [repository.fetch(file) for file in files]
    return first.parent
