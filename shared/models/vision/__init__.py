"""Vision towers as data: what they turn a picture into, and what that costs."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from msgspec.structs import replace

from shardctl.shared.errors import ModelError
from shardctl.shared.models.config import Config
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype
from shardctl.shared.models.tensors import WeightSpec
from shardctl.shared.models.vision.kind import TowerKind
from shardctl.shared.models.vision.tower import Tower
from shardctl.shared.subclasses import subclasses_in

# Any other type is quantised. It is widened to float16, since a quantised product would round the activations too.
_FLOAT_TYPES: dict[str, Dtype] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


@cache
def tower_kinds() -> dict[str, type[TowerKind]]:
    """By `Tower.kind`."""
    return {kind.name: kind for kind in subclasses_in(f"{__name__}.kinds", TowerKind)}


def read_tower(config: Mapping[str, Any], stored_types: Mapping[str, str] | None = None) -> Tower | None:
    """The tower of a checkpoint, or None if it has none. Raises, with the cause, for one that cannot run.

    `stored_types` has the `TensorInfo.dtype` of each of the checkpoint's tensors, by name. With it the tower's
    matrices are held as they are stored, and a checkpoint that was stripped of them has no tower. Without it they
    are held in float32.
    """
    vision = Config(config).optional("vision_config", dict)
    if vision is None:
        return None
    Config(vision).require_value("deepstack_visual_indexes", [])
    kind = next((kind for kind in tower_kinds().values() if config.get("model_type") in kind.model_types), None)
    if kind is None:
        return None
    dtype: Dtype = "f32"
    if stored_types is not None:
        own_types = {name: each for name, each in stored_types.items() if name.startswith(kind.prefixes)}
        if not own_types:
            return None
        dtype = _held_dtype(own_types)
    try:
        tower = kind(config).tower()
    except (ValueError, ArithmeticError) as error:
        raise ModelError(f"config.json is not valid: {error}.") from None
    if tower.rope_theta and tower.head_dim % 4:
        raise ModelError(f"The vision tower's rope needs a multiple of 4 as the size of a head, not {tower.head_dim}.")
    return _with_sizes(replace(tower, dtype=dtype))


def _held_dtype(stored_types: Mapping[str, str]) -> Dtype:
    """The one that suits most matrices of the MLPs. Norms and biases may be wider."""
    matrices = [each for name, each in stored_types.items() if ".mlp." in name and name.endswith(".weight")]
    dtypes = Counter[Dtype](_FLOAT_TYPES.get(each, "f16") for each in matrices)
    return max(dtypes, key=dtypes.__getitem__, default="f32")


def _with_sizes(tower: Tower) -> Tower:
    def count(weight: WeightSpec) -> int:
        return sum(tensor.held_weights for tensor in weight.tensors)

    def size(weight: WeightSpec) -> int:
        return int(count(weight) * BYTES_PER_WEIGHT[tower.dtype if weight.is_matrix else "f32"])

    groups = tower_kinds()[tower.kind].weights(tower)
    return replace(
        tower,
        weight_bytes=sum(size(weight) for group in groups.values() for weight in group.values()),
        projector_weights=sum(count(weight) for weight in groups["projector"].values() if weight.is_matrix),
    )
