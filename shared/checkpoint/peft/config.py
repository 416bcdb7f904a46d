"""The settings of an adapter_config.json."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from shardctl.shared.errors import ModelError

CONFIG_FILE = "adapter_config.json"
MERGE_ADVICE = "Merge it into its base model with PEFT, and serve the result."

# Settings that change what an adapter computes, or what it holds. Each must be unset.
_NOT_IMPLEMENTED = {
    "use_dora": "DoRA",
    "lora_bias": "biases on its low-rank products",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trained token embeddings",
    "target_parameters": "adapters on experts or other bare parameters",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "velora_config": "VeLoRA",
    "megatron_config": "Megatron's layers",
}
# The values of `init_lora_weights` that leave the base model's weights as they are.
_PLAIN_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_LARGEST_FLOAT32 = 3.4e38

_Rank = Annotated[int, Meta(ge=1)]
_Value = TypeVar("_Value")


class LoraConfig(Struct, frozen=True):
    """The settings that bear on serving, with PEFT's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    base_model_name_or_path: str = ""
    target_modules: list[str] | str = ""  # a string is a regular expression
    exclude_modules: list[str] | str = ""
    layers_to_transform: list[int] | int | None = None

    def __post_init__(self) -> None:
        if not all(abs(alpha) <= _LARGEST_FLOAT32 for alpha in (self.lora_alpha, *self.alpha_pattern.values())):
            raise ValueError("an alpha is not finite in float32")
        for pattern in (*self.rank_pattern, *self.alpha_pattern):
            try:
                _compiled(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r:.80} is no regular expression ({error})") from None

    def rank(self, module: str) -> int:
        """`module` is a full name in transformers' model."""
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """What its low-rank product is multiplied by."""
        rank = self.rank(module)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def targets_every_layer(self) -> bool:
        if isinstance(self.target_modules, str) or self.exclude_modules or self.layers_to_transform is not None:
            return False
        return not any(re.search(r"\d", name) for name in self.target_modules)


def read_config(settings: Mapping[str, Any], location: str) -> LoraConfig:
    """Raises, with the setting's name, unless it describes plain LoRA."""
    kind = settings.get("peft_type")
    if kind is None:
        raise ModelError(f"{CONFIG_FILE} of {location} has no peft_type. shardctl reads adapters as PEFT saves them.")
    if kind != "LORA":
        raise ModelError(f"The adapter {location} has the peft_type {kind!r:.80}, and only LORA is supported.")
    for key, feature in _NOT_IMPLEMENTED.items():
        if settings.get(key):
            raise ModelError(f"The adapter {location} uses {feature} ({key}), which is not supported. {MERGE_ADVICE}")
    if (bias := settings.get("bias")) not in (None, "none"):
        raise ModelError(
            f"The adapter {location} has trained biases (bias is {bias!r:.80}), which is not supported. {MERGE_ADVICE}"
        )
    if (start := settings.get("init_lora_weights")) not in _PLAIN_INITIALISATIONS:
        raise ModelError(
            f"The adapter {location} has init_lora_weights {start!r:.80}, so it was trained on a changed copy of its "
            f"base model. {MERGE_ADVICE}"
        )
    try:
        return msgspec.convert({key: value for key, value in settings.items() if value is not None}, LoraConfig)
    except msgspec.ValidationError as error:
        raise ModelError(f"{CONFIG_FILE} of {location} is not valid: {error}.") from None


@lru_cache(maxsize=4096)  # there may be one for each module, which is more than `re` keeps
def _compiled(pattern: str) -> re.Pattern[str]:
    """A pattern stands for the last parts of a module's name."""
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def _first_match(by_pattern: Mapping[str, _Value], module: str, default: _Value) -> _Value:
    return next((value for pattern, value in by_pattern.items() if _compiled(pattern).fullmatch(module)), default)
