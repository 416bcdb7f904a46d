"""The base of every type of mmproj file: how llama.cpp's converter describes a vision tower."""

from collections.abc import Mapping
from typing import Any, ClassVar

from shardctl.shared.checkpoint.gguf.architecture import count_in, layer_of, settings_under
from shardctl.shared.checkpoint.gguf.header import Header
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.models.config import Config

_SOUND = ("a.", "mm.a.")


class Projector:
    """The files of one `projector_type`, and the config and the tensor names that transformers has for them."""

    name: ClassVar[str]
    # By the `model_type` of each language model that it fits: that of the two together.
    model_types: ClassVar[dict[str, str]]
    # By their keys in the config: the tokens that mark a picture, which the language model must have.
    tokens: ClassVar[dict[str, str]]

    # As in `GgufArchitecture`.
    model_tensors: ClassVar[dict[str, str]]
    layer_tensors: ClassVar[dict[str, str]]
    layer_prefix: ClassVar[str]

    def __init__(self, header: Header, text_config: Mapping[str, Any], text_metadata: Mapping[str, Any]) -> None:
        self.clip = Config(settings_under("clip.", header.metadata))
        self.metadata = Config(settings_under("clip.vision.", header.metadata))
        self.text_config = dict(text_config)
        self.text_metadata = Config(text_metadata)
        self.stored = {name: info for name, info in header.tensors.items() if not name.startswith(_SOUND)}
        self.vocabulary = self.text_metadata.optional("tokenizer.ggml.tokens", list[str]) or []

    def mismatch(self) -> str | None:
        """Why it cannot be the tower of this language model."""
        if self.text_config["model_type"] not in self.model_types:
            return f"its projector is {self.name}, and the model is {self.text_config['model_type']}"
        if self.output_width != self.text_config["hidden_size"]:
            return f"its rows are {self.output_width:,} wide, and the model's {self.text_config['hidden_size']:,}"
        missing = [token for token in self.tokens.values() if token not in self.vocabulary]
        return f"the model has no token {missing[0]}" if missing else None

    def check(self) -> None:
        """Refuse the settings that would otherwise be ignored."""
        self.clip.require_value("use_gelu", True)
        self.clip.require_value("use_silu", False)

    def config(self) -> dict[str, Any]:
        """That of the whole multimodal checkpoint."""
        return {
            "model_type": self.model_types[self.text_config["model_type"]],
            "tie_word_embeddings": self.text_config["tie_word_embeddings"],
            "text_config": self.text_config | self.text_settings(),
            "vision_config": self.vision_config(),
            "image_processor": self.image_processor(),
        } | {key: self.vocabulary.index(token) for key, token in self.tokens.items()}

    def text_settings(self) -> dict[str, Any]:
        """Those of the language model that matter only to pictures."""
        return {}

    def vision_config(self) -> dict[str, Any]:
        """The width of the MLPs is that of their tensors, since early files state a wrong one."""
        return {
            "hidden_size": self.hidden,
            "intermediate_size": self.shape_of("v.blk.0.ffn_up.weight")[0],
            "num_hidden_layers": count_in(self.metadata, "block_count"),
            "num_attention_heads": self.heads,
            "patch_size": self.patch,
        }

    def image_processor(self) -> dict[str, Any]:
        return {
            "do_normalize": True,
            "image_mean": self.metadata.required("image_mean", list[float]),
            "image_std": self.metadata.required("image_std", list[float]),
        }

    def tensors(self) -> dict[str, TensorInfo]:
        """By their names in transformers."""
        return {self._name_in_transformers(name): info for name, info in self.stored.items()}

    @property
    def output_width(self) -> int:
        raise NotImplementedError

    @property
    def hidden(self) -> int:
        return self.metadata.required("embedding_length", int)

    @property
    def heads(self) -> int:
        return count_in(self.metadata, "attention.head_count")

    @property
    def patch(self) -> int:
        return count_in(self.metadata, "patch_size")

    @property
    def norm_eps(self) -> float:
        return self.metadata.required("attention.layer_norm_epsilon", float)

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        if tensor not in self.stored or not self.stored[tensor].shape:
            raise ValueError(f"it lists no tensor {tensor}")
        return self.stored[tensor].shape

    def _name_in_transformers(self, name: str) -> str:
        layer, own = layer_of(name.removeprefix("v."))
        names = self.model_tensors if layer is None else self.layer_tensors
        prefix = "" if layer is None else f"{self.layer_prefix}{layer}."
        module, _, suffix = own.rpartition(".")
        if own in names:
            return prefix + names[own]
        if module in names:
            return f"{prefix}{names[module]}.{suffix}"
        raise ValueError(f"it has the tensor {name:.80}, which is not supported in a {self.name} projector")
