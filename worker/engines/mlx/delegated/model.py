"""A shard's part of one of mlx-lm's models."""

import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
from mlx import nn

from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import Config
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.worker.engines.mlx.batch import RaggedBatch
from shardctl.worker.engines.mlx.delegated.arguments import check_windows, model_class
from shardctl.worker.engines.mlx.delegated.attention import LayerCache, take_over_attention
from shardctl.worker.engines.mlx.matrices import Packing, QuantisedMatrix, look_up
from shardctl.worker.engines.mlx.model import scaled
from shardctl.worker.engines.mlx.precision import narrowed


class DelegatedModel:
    """A shard's forward pass through mlx-lm's layers. The parameters of `module` take no memory until loaded."""

    def __init__(self, spec: ShardSpec, checkpoint_config: Mapping[str, Any], activations: mx.Dtype) -> None:
        model = spec.model
        config = Config(checkpoint_config)
        self.module = _build(model, config)
        self._activations = activations
        self._layers = {index: self.module.model.layers[index] for index in range(spec.start, spec.end)}
        self._embedding_scale, self._logit_scale = _scales(model, self.module.args)
        self._windows = _own_windows(self.module, model, config)
        for layer in self._layers.values():
            take_over_attention(layer)
        _keep_own_parts(self.module, spec)

    def run_layers(self, hidden: mx.array | None, tokens: mx.array | None, batch: RaggedBatch) -> mx.array:
        if hidden is None:
            assert tokens is not None
            hidden = batch.with_tiles(scaled(self._look_up(tokens), self._embedding_scale))
        hidden = narrowed(hidden, self._activations)[:, None]
        for index, layer in self._layers.items():
            hidden = layer(hidden, None, LayerCache(batch, index, self._windows[index]))
            batch.start_computing(index, hidden)
        return hidden.squeeze(1)

    def final_norm(self, hidden: mx.array) -> mx.array:
        return mx.array(self.module.model.norm(hidden))

    def logits(self, normalised: mx.array) -> mx.array:
        head = self.module.lm_head if "lm_head" in self.module else self.module.model.embed_tokens.as_linear
        return scaled(head(normalised), self._logit_scale)

    def _look_up(self, tokens: mx.array) -> mx.array:
        table = self.module.model.embed_tokens
        if "scales" not in table:
            return mx.array(table(tokens))
        # The table's own call would round its rows to the scales' 16 bits.
        arrays = [table[name] for name in ("weight", "scales", "biases") if name in table]
        packing = Packing(mode=table.mode, bits=table.bits, group_size=table.group_size)
        return look_up(QuantisedMatrix(arrays, packing, self._activations), tokens)


def _build(model: Model, config: Config) -> Any:
    classes, settings = model_class(model, config)
    try:
        return classes.Model(classes.ModelArgs.from_dict(settings))
    except (TypeError, ValueError, LookupError, AssertionError) as error:
        raise ModelError(f"mlx-lm cannot build a {model.architecture.family} from config.json: {error}.") from None


def _scales(model: Model, arguments: Any) -> tuple[float, float]:
    """Of the embedding and of the logits: all that a model's own `__call__` does besides calling its parts."""
    match model.architecture.family:
        case "gemma":
            return math.sqrt(arguments.hidden_size), 1
        case "cohere" | "cohere2":
            return 1, arguments.logit_scale
    return 1, 1


def _own_windows(module: Any, model: Model, config: Config) -> list[int]:
    """mlx-lm gives a sliding layer a cache of the window's size."""
    caches = module.make_cache() if hasattr(module, "make_cache") else [None] * model.architecture.layer_count
    windows = [min(getattr(cache, "max_size", model.context), model.context) for cache in caches]
    check_windows(model, config, windows)
    return windows


def _keep_own_parts(module: Any, spec: ShardSpec) -> None:
    """The config says whether the head is tied, though some classes have made up their mind."""
    architecture, body = spec.model.architecture, module.model
    body.layers = [layer if spec.start <= i < spec.end else nn.Identity() for i, layer in enumerate(body.layers)]
    if not (spec.is_first or (spec.has_head and architecture.tied_head)):
        del body["embed_tokens"]
    if not spec.is_last:
        del body["norm"]
    module.pop("lm_head", None)
    if spec.has_head and not architecture.tied_head:
        module.lm_head = nn.Linear(architecture.hidden, architecture.vocabulary, bias=False)
