"""The tower of Gemma 3."""

import math

from msgspec.structs import replace

from shardctl.shared.models.config import unsupported
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain
from shardctl.shared.models.vision.kind import Weights
from shardctl.shared.models.vision.siglip import SiglipTower
from shardctl.shared.models.vision.tower import Tower


class Gemma3Tower(SiglipTower):
    """Its projector takes the mean of a square of patches, and then has an RMS norm and one matrix."""

    name = "gemma3"
    model_types = ("gemma3",)
    prefixes = ("vision_tower.vision_model.", "vision_tower.")
    gain_offset = 1.0

    def tower(self) -> Tower:
        self.vision.require_value("model_type", "siglip_vision_model")
        side = self.size("image_size")
        rows = self.config.get("mm_tokens_per_image", 256)
        rows_across = math.isqrt(max(rows, 1))
        tower = self.encoder(side, merge=side // self.size("patch_size") // rows_across)
        if tower.max_rows != rows:
            raise unsupported("mm_tokens_per_image", rows)
        return replace(tower, is_bidirectional=True)

    @classmethod
    def projector_weights(cls, tower: Tower) -> Weights:
        name = "multi_modal_projector.mm_input_projection_weight"
        projection = TensorSpec(name, (tower.hidden, tower.output_width), suffix="", transposed=True)
        return super().projector_weights(tower) | {
            "pooled_norm": gain("multi_modal_projector.mm_soft_emb_norm", tower.hidden),
            "projection": WeightSpec((projection,)),
        }
