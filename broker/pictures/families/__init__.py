"""The `Tiling` of each family that sees."""

from shardctl.broker.pictures.families.gemma3 import Gemma3Tiling
from shardctl.broker.pictures.families.gemma4 import Gemma4Tiling
from shardctl.broker.pictures.families.idefics3 import Idefics3Tiling
from shardctl.broker.pictures.families.qwen3_5 import Qwen35Tiling

AnyTiling = Gemma3Tiling | Gemma4Tiling | Idefics3Tiling | Qwen35Tiling

# By `Tower.kind`.
TILINGS: dict[str, type[AnyTiling]] = {
    "gemma3": Gemma3Tiling,
    "gemma4": Gemma4Tiling,
    "idefics3": Idefics3Tiling,
    "qwen3_5": Qwen35Tiling,
}
