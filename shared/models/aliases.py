"""Short names for well-known models. Each is the publisher's own checkpoint, or with `-4bit` mlx-community's."""

import re
from difflib import get_close_matches

from shardctl.shared.models.references import local_reference, short_reference

_PUBLISHED = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "qwen3-235b-a22b": "Qwen/Qwen3-235B-A22B",
    "qwen3-coder-30b-a3b": "Qwen/Qwen3-Coder-30B-A3B-Instruct",
    **{
        f"qwen3.5-{size.lower()}": f"Qwen/Qwen3.5-{size}"
        for size in ("0.8B", "2B", "4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B")
    },
    **{f"qwen3.6-{size.lower()}": f"Qwen/Qwen3.6-{size}" for size in ("27B", "35B-A3B")},
    **{f"gemma-4-{size.lower()}": f"google/gemma-4-{size}-it" for size in ("E2B", "E4B", "26B-A4B", "31B")},
    **{f"gpt-oss-{size}b": f"openai/gpt-oss-{size}b" for size in (20, 120)},
    **{f"glm-{name.lower()}": f"zai-org/GLM-{name}" for name in ("4.5", "4.5-Air", "4.6", "4.7", "4.7-Flash")},
    "deepseek-v3-671b": "deepseek-ai/DeepSeek-V3",
    "deepseek-v3.1-671b": "deepseek-ai/DeepSeek-V3.1",
    "deepseek-r1-671b": "deepseek-ai/DeepSeek-R1-0528",
    "deepseek-r1-8b": "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B",
    **{f"deepseek-r1-{size}b": f"deepseek-ai/DeepSeek-R1-Distill-Qwen-{size}B" for size in (1.5, 7, 14, 32)},
    "deepseek-r1-70b": "deepseek-ai/DeepSeek-R1-Distill-Llama-70B",
}
_ALSO_CONVERTED = {
    "llama-3-8b": "meta-llama/Meta-Llama-3-8B-Instruct",
    "llama-3-70b": "meta-llama/Meta-Llama-3-70B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.2-1b": "meta-llama/Llama-3.2-1B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-3.3-70b": "meta-llama/Llama-3.3-70B-Instruct",
    "mistral-7b": "mistralai/Mistral-7B-Instruct-v0.3",
    "mixtral-8x7b": "mistralai/Mixtral-8x7B-Instruct-v0.1",
    **{f"qwen2.5-{size}b": f"Qwen/Qwen2.5-{size}B-Instruct" for size in (0.5, 7)},
    **{f"qwen3-{size}b": f"Qwen/Qwen3-{size}B" for size in (0.6, 1.7, 4, 8, 14, 32)},
    "qwen3-30b-a3b": "Qwen/Qwen3-30B-A3B",
    "phi-3.5-mini": "microsoft/Phi-3.5-mini-instruct",
    "phi-4-mini": "microsoft/Phi-4-mini-instruct",
    **{f"gemma-3-{size}b": f"google/gemma-3-{size}b-it" for size in (1, 4, 12, 27)},
}

ALIASES = dict(_PUBLISHED)
for _alias, _id in _ALSO_CONVERTED.items():
    ALIASES |= {_alias: _id, f"{_alias}-4bit": f"mlx-community/{_id.partition('/')[2]}-4bit"}

# What Ollama means by a family's name alone, or with `:latest`.
_LATEST = (
    "smollm2-1.7b", "llama-3-8b", "llama-3.1-8b", "llama-3.2-3b", "llama-3.3-70b", "mistral-7b", "mixtral-8x7b",
    "qwen2.5-7b", "qwen3-8b", "qwen3-coder-30b", "qwen3.5-9b", "phi-3.5-mini", "gemma-3-4b", "gemma-4-e4b",
    "gpt-oss-20b", "deepseek-v3-671b", "deepseek-v3.1-671b", "deepseek-r1-8b",
)  # fmt: skip
_ACTIVE_SIZE = re.compile(r"-a\d+b")  # of a model with experts. Ollama's short tags leave it out


def _spelling(name: str) -> str:
    """What `llama-3.2-1b` and Ollama's `llama3.2:1b` have in common."""
    return re.sub("[-:]", "", name.lower().removesuffix(":latest"))


_BY_SPELLING = {_spelling(name): id for alias, id in ALIASES.items() for name in (alias, _ACTIVE_SIZE.sub("", alias))}
_BY_SPELLING |= {_spelling(alias.rpartition("-")[0]): _BY_SPELLING[_spelling(alias)] for alias in _LATEST}
_BY_SPELLING |= {
    _spelling("phi3.5:3.8b"): ALIASES["phi-3.5-mini"],
    _spelling("phi4-mini:3.8b"): ALIASES["phi-4-mini"],
}


def full_name(name: str) -> str:
    """Expand an alias, in our spelling or Ollama's."""
    return _BY_SPELLING.get(_spelling(name)) or short_reference(name)


def is_alias(name: str) -> bool:
    """Whether a name is surely a model's. A family's alone, such as `mistral`, may be just a word."""
    return _spelling(name) in _BY_SPELLING and not name.isalpha()


def suggestion(unknown: str) -> str:
    return "".join(
        f" Did you mean {alias}?" for alias in get_close_matches(unknown.lower(), ALIASES, 1, 0.8) if "/" not in unknown
    )


def model_name(given: str) -> str:
    """What an operator means: a folder or a file of that name comes before an alias."""
    return given if local_reference(given) else full_name(given)
