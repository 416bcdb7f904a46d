"""BERT and XLM-RoBERTa, as embedders and rerankers."""

from typing import Any, ClassVar

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture
from shardctl.shared.checkpoint.gguf.pooling import CLS, RANK, embedder_settings
from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import unsupported


class BertGguf(GgufArchitecture):
    """Also XLM-RoBERTa, which is BERT once the converter has cut the rows for padding off its table of positions."""

    name = "bert"
    model_type = "bert"
    is_causal = False
    norm_eps_key = "attention.layer_norm_epsilon"
    activations = ("gelu",)
    model_tensors: ClassVar = {
        "token_embd": "bert.embeddings.word_embeddings",
        "position_embd": "bert.embeddings.position_embeddings",
        "token_types": "bert.embeddings.token_type_embeddings",
        "token_embd_norm": "bert.embeddings.LayerNorm",
        "cls": "bert.pooler.dense",
        "cls.output": "classifier",
    }
    layer_prefix = "bert.encoder.layer."
    layer_tensors: ClassVar = {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }

    def config(self) -> dict[str, Any]:
        config = self.sizes() | {
            "max_position_embeddings": self.rows_of("position_embd.weight"),
            "model_max_length": self.metadata.required("context_length", int),
            "type_vocab_size": self.rows_of("token_types.weight"),
            "layer_norm_eps": self.norm_eps,
        }
        return config | (self._reranker_settings() if self.has("cls.output.weight") else self._embedder_settings())

    def _embedder_settings(self) -> dict[str, Any]:
        return embedder_settings(self.metadata.required("pooling_type", int))

    def _reranker_settings(self) -> dict[str, Any]:
        if (pooling_type := self.metadata.get("pooling_type", RANK)) not in (CLS, RANK):
            raise unsupported("pooling_type", pooling_type)
        if not self.has("cls.weight"):
            raise ModelError(
                "config.json lists a classifier without the pooler before it, which llama.cpp's converter leaves out "
                "of BERT. Its scores would be wrong, so use the reranker's safetensors."
            )
        labels = self.rows_of("cls.output.bias")
        return {"architectures": ["BertForSequenceClassification"], "num_labels": labels}
