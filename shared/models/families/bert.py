"""BERT and RoBERTa: encoders that embed texts, or score a document for a query."""

from typing import Any, ClassVar

from msgspec.structs import replace

from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture, LayerList
from shardctl.shared.models.blocks import Activation, EncoderAttention, EncoderMlp
from shardctl.shared.models.encoder_ends import EncoderEnds
from shardctl.shared.models.family import Family, TensorNames
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.sentence_transformers import SentenceSettings


def _input_tensors(prefix: str) -> TensorNames:
    return {
        "embedding": (f"{prefix}embeddings.word_embeddings",),
        "positions": (f"{prefix}embeddings.position_embeddings",),
        "token_types": (f"{prefix}embeddings.token_type_embeddings",),
        "input_norm": (f"{prefix}embeddings.LayerNorm",),
    }


class Bert(Family):
    """An encoder with learned positions, whose layer norms follow the blocks. With a classifier it is a reranker."""

    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    is_encoder = True
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
    }
    activations: ClassVar[dict[str, Activation]] = {
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
    }

    base_prefix = "bert."
    model_tensors = _input_tensors(base_prefix) | {"pooler": ("bert.pooler.dense",), "score": ("classifier",)}
    layer_prefix = "bert.encoder.layer.{layer}."
    layer_tensors: ClassVar[TensorNames] = {
        "query": ("attention.self.query",),
        "key": ("attention.self.key",),
        "value": ("attention.self.value",),
        "output": ("attention.output.dense",),
        "mixer_norm": ("attention.output.LayerNorm",),
        "up": ("intermediate.dense",),
        "down": ("output.dense",),
        "feed_forward_norm": ("output.LayerNorm",),
    }

    def check(self) -> None:
        self.config.require_value("position_embedding_type", "absolute")
        self.config.require_value("is_decoder", False)
        self.config.require_value("add_cross_attention", False)

    def architecture(self) -> Architecture:
        config = self.config
        settings = SentenceSettings(config)
        hidden = config.required("hidden_size", int)
        ends = self.ends()
        if self._has_classifier() and not settings.pools:
            self._check_labels()
            pooling = settings.reranker()
            ends = replace(ends, score_activation=settings.score_activation())
        else:
            pooling = settings.embedder(hidden)
        return Architecture(
            family=config.required("model_type", str),
            layer_list=LayerList.of(map(self.layer, range(config.required("num_hidden_layers", int)))),
            hidden=hidden,
            vocabulary=config.required("vocab_size", int),
            max_context=settings.max_length(ends.positions - ends.first_position),
            norm_eps=config.required("layer_norm_eps", float),
            tied_head=False,
            pooling=pooling,
            is_encoder=True,
            encoder_ends=ends,
        )

    def ends(self) -> EncoderEnds:
        token_types = self.config.required("type_vocab_size", int)
        positions = self.config.required("max_position_embeddings", int)
        return EncoderEnds(positions, token_types, document_type=1 if token_types > 1 else 0)

    def layer(self, index: int) -> Layer:
        config = self.config
        hidden = config.required("hidden_size", int)
        heads = config.required("num_attention_heads", int)
        if heads < 1 or hidden % heads:
            raise ValueError(f"its hidden size of {hidden} does not divide among {heads} heads")
        mlp = EncoderMlp(config.required("intermediate_size", int), self.activation(), bias=True)
        return Layer(EncoderAttention.of(heads, hidden // heads), mlp)

    def _has_classifier(self) -> bool:
        classes = self.config.optional("architectures", list[str]) or ()
        return any(name.endswith("ForSequenceClassification") for name in classes)

    def _check_labels(self) -> None:
        """transformers leaves the labels out of a config that has its default of two."""
        labels = len(self.config.section("id2label")) or self.config.get("num_labels", 2)
        if labels != 1:
            raise ModelError(f"The model is a classifier with {labels} labels, and a reranker must have one.")


class Roberta(Bert):
    """BERT with positions that begin after the padding id, no token types in its texts, and another classifier."""

    model_types = ("roberta", "xlm-roberta")
    defaults = Bert.defaults | {"pad_token_id": 1}

    base_prefix = "roberta."
    model_tensors = _input_tensors(base_prefix) | {"pooler": ("classifier.dense",), "score": ("classifier.out_proj",)}
    layer_prefix = "roberta.encoder.layer.{layer}."

    def ends(self) -> EncoderEnds:
        padding_id = self.config.required("pad_token_id", int)
        if padding_id < 0:
            raise ValueError(f"its pad_token_id is {padding_id}")
        return replace(super().ends(), document_type=0, padding_id=padding_id)
