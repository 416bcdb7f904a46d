"""Short names for well-known models. Each is the publisher's own checkpoint, or with `-4bit` mlx-community's."""

from difflib import get_close_matches

from shardctl.shared.models.references import local_reference, short_reference

_PUBLISHED = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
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


def full_name(name: str) -> str:
    return ALIASES.get(name.lower()) or short_reference(name)


def suggestion(unknown: str) -> str:
    return "".join(
        f" Did you mean {alias}?" for alias in get_close_matches(unknown.lower(), ALIASES, 1, 0.8) if "/" not in unknown
    )


def model_name(given: str) -> str:
    """What an operator means: a folder or a file of that name comes before an alias."""
    return given if local_reference(given) else full_name(given)
