"""What every kind of tower says of itself: how to read its config, and the names and shapes of its tensors."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from shardctl.shared.models.config import Config, unsupported
from shardctl.shared.models.families import family_of
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, linear, vector
from shardctl.shared.models.vision.tower import CHANNELS, PerChannel, Tower

# Weights by the names that the engine uses. The role of each tensor is its module's name in the checkpoint.
Weights = dict[str, WeightSpec]


class TowerKind:
    """One architecture of tower, holding the settings of one checkpoint. transformers' source is its specification."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # of the whole multimodal checkpoint
    defaults: ClassVar[dict[str, Any]]  # for its `vision_config`
    processor_defaults: ClassVar[dict[str, Any]] = {
        "do_normalize": True,
        "do_rescale": True,
        "image_mean": 0.5,
        "image_std": 0.5,
        "rescale_factor": 1 / 255,
    }
    # How the names of the encoder's tensors may begin. Their roles have the first.
    prefixes: ClassVar[tuple[str, ...]]
    has_patch_convolution: ClassVar = True  # otherwise a linear layer, whose inputs have their channels last
    gain_offset: ClassVar = 0.0  # added to each weight that `is_gain`

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = Config(config)
        self.text = family_of(config).config
        self.vision = _with_defaults(self.config.section("vision_config"), self.defaults)
        self.processor = _with_defaults(self.config.section("image_processor"), self.processor_defaults)

    def tower(self) -> Tower:
        """All but the sizes of its weights. Raises, with the cause, for a setting that is not implemented."""
        raise NotImplementedError

    @classmethod
    def embedding_weights(cls, tower: Tower) -> Weights:
        """Those before the layers."""
        raise NotImplementedError

    @classmethod
    def layer_weights(cls, tower: Tower, index: int) -> Weights:
        raise NotImplementedError

    @classmethod
    def projector_weights(cls, tower: Tower) -> Weights:
        """Those after the layers."""
        raise NotImplementedError

    @classmethod
    def weights(cls, tower: Tower) -> dict[str, Weights]:
        """In the groups that are converted and loaded together. Their order is part of the converted weights."""
        layers = {f"layer-{index}": cls.layer_weights(tower, index) for index in range(tower.layers)}
        return {"embedding": cls.embedding_weights(tower), **layers, "projector": cls.projector_weights(tower)}

    @classmethod
    def stored_name(cls, wanted: TensorSpec, stored: Collection[str]) -> str:
        """Its name among the tensors of a checkpoint, or its usual name if that lacks it."""
        usual = wanted.role + wanted.suffix
        spellings = (usual.replace(cls.prefixes[0], prefix, 1) for prefix in cls.prefixes)
        return next((name for name in spellings if name in stored), usual)

    def size(self, key: str) -> int:
        """A setting of `vision_config` that must be 1 or more."""
        value = self.vision.required(key, int)
        if value < 1:
            raise unsupported(f"vision_config.{key}", value)
        return value

    def head_dim(self, heads: int) -> int:
        """For heads that divide the hidden size between them."""
        hidden = self.size("hidden_size")
        if hidden % heads:
            raise ValueError(f"the {heads} heads of its vision tower do not divide a hidden size of {hidden}")
        return hidden // heads

    def rope_theta(self, default: float) -> float:
        rope = Config(self.vision.section("rope_parameters"))
        if (rope_type := rope.get("rope_type", "axial")) not in ("axial", "default"):
            raise unsupported("vision_config.rope_type", rope_type)
        return rope.get("rope_theta", self.vision.get("rope_theta", default))

    def pixel_factors(self) -> tuple[PerChannel, PerChannel]:
        """The scale and the offset that do the image processor's rescaling and normalising."""
        processor = self.processor
        factor = processor.required("rescale_factor", float) if processor.flag("do_rescale") else 1.0
        if not processor.flag("do_normalize"):
            return (factor, factor, factor), (0.0, 0.0, 0.0)
        mean = self._per_channel("image_mean")
        std = self._per_channel("image_std")
        if 0 in std:
            raise unsupported("image_std", std)
        scale = (factor / std[0], factor / std[1], factor / std[2])
        return scale, (-mean[0] / std[0], -mean[1] / std[1], -mean[2] / std[2])

    def _per_channel(self, key: str) -> list[float]:
        """One number stands for all three."""
        if not isinstance(self.processor.values[key], list | tuple):
            return [self.processor.required(key, float)] * CHANNELS
        values = self.processor.required(key, list[float])
        if len(values) != CHANNELS:
            raise unsupported(key, values)
        return values


def dense(name: str, modules: list[str], outputs: int, inputs: int, has_bias: bool = True) -> Weights:
    """The matrices of those modules, stacked, with their biases."""
    return linear(name, [TensorSpec(module, (outputs, inputs)) for module in modules], has_bias)


def patch_embedding(module: str, tower: Tower) -> WeightSpec:
    """As a vector, which may be stored in any shape: checkpoints differ in the order of its axes."""
    return vector(module, tower.hidden * tower.frames * tower.patch_values)


def layer_norm(name: str, module: str, size: int) -> Weights:
    return {name: vector(module, size), f"{name}_bias": bias(module, size)}


def bias(module: str, size: int) -> WeightSpec:
    return WeightSpec((TensorSpec(module, (size,), suffix=".bias"),))


def parameter(tensor: str, size: int) -> WeightSpec:
    """A vector whose name has no suffix."""
    return WeightSpec((TensorSpec(tensor, (size,), suffix=""),))


def _with_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> Config:
    return Config({**defaults, **{key: value for key, value in values.items() if value is not None}})
