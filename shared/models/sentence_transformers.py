"""What a checkpoint's sentence-transformers files say of its vectors, read as that library reads them."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import Config
from shardctl.shared.models.encoder_ends import ScoreActivation
from shardctl.shared.models.pooling import Pooling

_MODULES = ("Transformer", "Pooling", "Normalize")
_MODES: dict[str, Literal["cls", "mean", "last"]] = {"cls": "cls", "mean": "mean", "lasttoken": "last"}
# Older files have a flag for each mode, whose name may be longer than the mode's.
_FLAG = "pooling_mode_"
_FLAG_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid"}


class _Module(Struct):
    """An entry of modules.json."""

    type: str


class _TransformerSettings(Struct):
    """sentence_bert_config.json."""

    max_seq_length: int | None = None
    do_lower_case: bool | None = None
    modality_config: dict[str, Any] | None = None


class _ModelSettings(Struct):
    """config_sentence_transformers.json."""

    activation_fn: str | None = None
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Files(Struct):
    """The section `sentence_transformers` of a manifest's config."""

    modules: list[_Module] = []
    pooling: dict[str, Any] | None = None
    config: _TransformerSettings = msgspec.field(default_factory=_TransformerSettings)
    model: _ModelSettings = msgspec.field(default_factory=_ModelSettings)
    activation_fn: str | None = None  # from the section of that name in config.json itself


class SentenceSettings:
    """The settings of a model that embeds or reranks. Any file may be absent, and then its defaults hold."""

    def __init__(self, config: Config) -> None:
        self._config = config
        try:
            self._files = msgspec.convert(config.section("sentence_transformers"), _Files)
        except msgspec.ValidationError as error:
            raise ModelError(f"The checkpoint's sentence-transformers files are not valid: {error}.") from None
        self._modules = [module.type.rpartition(".")[2] for module in self._files.modules]

    @property
    def pools(self) -> bool:
        """Whether the files ask for a vector of each text."""
        return "Pooling" in self._modules

    def max_length(self, positions: int) -> int:
        """The tokens to which a text is cut, in a model that has so many positions."""
        stated = self._files.config.max_seq_length or self._config.optional("model_max_length", int)
        return min(stated or positions, positions)

    def embedder(self, width: int) -> Pooling:
        self._check()
        lower_case = bool(self._files.config.do_lower_case)
        return Pooling(self._mode(), width, normalise="Normalize" in self._modules, lower_case=lower_case)

    def reranker(self) -> Pooling:
        self._check()
        return Pooling("cls", width=1, is_reranker=True, lower_case=bool(self._files.config.do_lower_case))

    def score_activation(self) -> ScoreActivation:
        """What a `CrossEncoder` applies to its one logit."""
        oldest = self._config.optional("sbert_ce_default_activation_function", str)
        path = self._files.model.activation_fn or self._files.activation_fn or oldest or "Sigmoid"
        name = path.rpartition(".")[2]
        if name not in _ACTIVATIONS:
            raise _refusal(f"the activation {path!r:.80} for its scores")
        return _ACTIVATIONS[name]

    def _check(self) -> None:
        for module in self._modules:
            if module not in _MODULES:
                raise _refusal(f"a {module:.80} module")
        if "message" in (self._files.config.modality_config or {}):
            raise _refusal("a chat template around each text (the modality `message`)")
        model = self._files.model
        if model.default_prompt_name and (model.prompts or {}).get(model.default_prompt_name):
            raise _refusal("a default_prompt_name")
        if model.truncate_dim is not None:
            raise _refusal("a truncate_dim")

    def _mode(self) -> Literal["cls", "mean", "last"]:
        settings = self._files.pooling
        if settings is None and self.pools:
            raise ModelError("modules.json lists a Pooling module, but the checkpoint lacks that module's config.json.")
        modes = _stated_modes(settings or {}) or ["mean"]
        if len(modes) > 1 or modes[0] not in _MODES:
            raise _refusal(f"the pooling mode {' with '.join(modes):.80}")
        return _MODES[modes[0]]


def _stated_modes(settings: dict[str, Any]) -> list[str]:
    if stated := settings.get("pooling_mode"):
        return [str(mode) for mode in stated] if isinstance(stated, list) else [str(stated)]
    flags = [key.removeprefix(_FLAG) for key, is_set in settings.items() if key.startswith(_FLAG) and is_set]
    return [_FLAG_MODES.get(flag, flag) for flag in flags]


def _refusal(what: str) -> ModelError:
    return ModelError(f"The checkpoint's sentence-transformers settings call for {what}, which is not supported.")
