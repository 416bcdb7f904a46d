"""The tower of Qwen3.5, dense or with experts."""

import math

from shardctl.shared.models.config import Config, unsupported
from shardctl.shared.models.tensors import vector
from shardctl.shared.models.vision.kind import TowerKind, Weights, bias, dense, layer_norm, patch_embedding
from shardctl.shared.models.vision.tower import CHANNELS, Tower

# The published processors allow 16,384, but a tile's rows must fit in one frame.
MAX_ROWS = 2048


class Qwen35Tower(TowerKind):
    """Tiles of any shape, with interpolated position embeddings and a rope over both axes. Its projector is an MLP."""

    name = "qwen3_5"
    model_types = ("qwen3_5", "qwen3_5_moe")
    defaults = {  # noqa: RUF012
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "out_hidden_size": 3584,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    prefixes = ("visual.",)

    def tower(self) -> Tower:
        self.vision.require_value("hidden_act", "gelu_pytorch_tanh")
        self.vision.require_value("in_channels", CHANNELS)
        output_width = self.size("out_hidden_size")
        if output_width != self.text.required("hidden_size", int):
            raise unsupported("vision_config.out_hidden_size", output_width)
        table_rows = self.size("num_position_embeddings")
        if math.isqrt(table_rows) ** 2 != table_rows:
            raise unsupported("vision_config.num_position_embeddings", table_rows)
        patch = self.size("patch_size")
        merge = self.size("spatial_merge_size")
        heads = self.size("num_heads")
        pixel_scale, pixel_offset = self.pixel_factors()
        return Tower(
            kind=self.name,
            patch=patch,
            merge=merge,
            max_rows=self._max_rows((patch * merge) ** 2),
            layers=self.size("depth"),
            hidden=self.size("hidden_size"),
            heads=heads,
            head_dim=self.head_dim(heads),
            mlp_width=self.size("intermediate_size"),
            output_width=output_width,
            positions=math.isqrt(table_rows),
            rope_theta=self.rope_theta(10_000.0),
            frames=self.size("temporal_patch_size"),
            pixel_scale=pixel_scale,
            pixel_offset=pixel_offset,
        )

    @classmethod
    def embedding_weights(cls, tower: Tower) -> Weights:
        return {
            "patch": patch_embedding("visual.patch_embed.proj", tower),
            "patch_bias": bias("visual.patch_embed.proj", tower.hidden),
            "positions": vector("visual.pos_embed", tower.positions**2 * tower.hidden),
        }

    @classmethod
    def layer_weights(cls, tower: Tower, index: int) -> Weights:
        prefix = f"visual.blocks.{index}."
        hidden = tower.hidden
        return {
            **layer_norm("mixer_norm", f"{prefix}norm1", hidden),
            **dense("qkv", [f"{prefix}attn.qkv"], 3 * hidden, hidden),
            **dense("output", [f"{prefix}attn.proj"], hidden, hidden),
            **layer_norm("feed_forward_norm", f"{prefix}norm2", hidden),
            **dense("up", [f"{prefix}mlp.linear_fc1"], tower.mlp_width, hidden),
            **dense("down", [f"{prefix}mlp.linear_fc2"], hidden, tower.mlp_width),
        }

    @classmethod
    def projector_weights(cls, tower: Tower) -> Weights:
        merged = tower.merge**2 * tower.hidden
        return {
            **layer_norm("norm", "visual.merger.norm", tower.hidden),
            **dense("up", ["visual.merger.linear_fc1"], merged, merged),
            **dense("projection", ["visual.merger.linear_fc2"], tower.output_width, merged),
        }

    def _max_rows(self, pixels_in_row: int) -> int:
        """The processor's limit, which has two spellings, if that is below ours."""
        size = Config(self.processor.section("size"))
        pixels = self.processor.optional("max_pixels", int) or size.optional("longest_edge", int)
        return min(max(pixels // pixels_in_row, 1), MAX_ROWS) if pixels else MAX_ROWS
