"""A shard's part of one of mlx-lm's models. This is the one place where a model is built."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import mlx.core as mx
from mlx import nn

from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import Config
from shardctl.shared.models.families import family_of
from shardctl.shared.models.spec import Model, ShardSpec
from shardctl.worker.engines.mlx.arguments import check_windows, model_class
from shardctl.worker.engines.mlx.attention import LayerCache, RaggedBatch, take_over_attention
from shardctl.worker.engines.mlx.rope import Rotation


class MlxModel:
    """A shard's forward pass. The parameters of `module` take no memory until they are loaded."""

    def __init__(self, spec: ShardSpec, checkpoint_config: Mapping[str, Any]) -> None:
        model = spec.model
        config = Config(checkpoint_config) if model.architecture.delegated_to else family_of(checkpoint_config).config
        self.module = _build(model, config)
        self._layers = {index: self.module.model.layers[index] for index in range(spec.start, spec.end)}
        self._embedding_scale, self._logit_scale = _scales(model, self.module.args)
        if model.architecture.delegated_to:
            self._windows = _own_windows(self.module, model, config)
        else:
            self._windows = [
                layer.mixer.window or model.architecture.max_context for layer in model.architecture.layers
            ]
            _set_attention(self._layers, model)
        for layer in self._layers.values():
            take_over_attention(layer)
        _keep_own_parts(self.module, spec)

    def embed(self, tokens: mx.array, dtype: mx.Dtype) -> mx.array:
        table = self.module.model.embed_tokens
        if "scales" in table:  # the table's own call would round its rows to the scales' 16 bits
            scales, biases = table.scales[tokens].astype(dtype), table.biases[tokens].astype(dtype)
            rows = mx.dequantize(table.weight[tokens], scales, biases, table.group_size, table.bits)
        else:
            rows = table(tokens).astype(dtype)
        return _scaled(rows, self._embedding_scale)

    def run_layers(self, hidden: mx.array, batch: RaggedBatch) -> mx.array:
        hidden = hidden[:, None]
        for index, layer in self._layers.items():
            hidden = layer(hidden, None, LayerCache(batch, index, self._windows[index]))
            # The device computes this layer while Python describes the next.
            mx.async_eval(hidden)  # type: ignore[no-untyped-call, unused-ignore]
        return hidden.squeeze(1)

    def logits(self, hidden: mx.array) -> mx.array:
        head = self.module.lm_head if "lm_head" in self.module else self.module.model.embed_tokens.as_linear
        return _scaled(head(self.module.model.norm(hidden)), self._logit_scale)


def _set_attention(layers: Mapping[int, Any], model: Model) -> None:
    """Give mlx-lm's layers the rope and the scale that the architecture describes, whatever their class would use."""
    rotation = cache(Rotation)
    for index, layer in layers.items():
        block = model.architecture.layers[index].mixer
        layer.self_attn.rope = rotation(block.rope, block.head_dim, model.context)
        layer.self_attn.scale = block.scale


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
    return model.architecture.embedding_scale, model.architecture.logit_scale


def _scaled(values: mx.array, scale: float) -> mx.array:
    return values if scale == 1 else values * scale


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
    if not (spec.is_first or (spec.is_last and architecture.tied_head)):
        del body["embed_tokens"]
    if not spec.is_last:
        del body["norm"]
    module.pop("lm_head", None)
    if spec.is_last and not architecture.tied_head:
        module.lm_head = nn.Linear(architecture.hidden, architecture.vocabulary, bias=False)
