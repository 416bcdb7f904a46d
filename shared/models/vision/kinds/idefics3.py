"""The tower of SmolVLM and Idefics 3."""

from shardctl.shared.models.config import Config
from shardctl.shared.models.vision.kind import Weights, dense
from shardctl.shared.models.vision.siglip import SiglipTower
from shardctl.shared.models.vision.tower import Tower


class Idefics3Tower(SiglipTower):
    """Its projector lays a square of patches side by side (a pixel shuffle), and multiplies them by one matrix."""

    name = "idefics3"
    model_types = ("idefics3", "smolvlm")
    defaults = SiglipTower.defaults | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    prefixes = ("vision_model.",)

    def tower(self) -> Tower:
        side = Config(self.processor.section("max_image_size")).get("longest_edge", self.size("image_size"))
        return self.encoder(side, merge=self.config.get("scale_factor", 2))

    @classmethod
    def projector_weights(cls, tower: Tower) -> Weights:
        module = "connector.modality_projection.proj"
        projection = dense("projection", [module], tower.output_width, tower.merge**2 * tower.hidden, has_bias=False)
        return super().projector_weights(tower) | projection
