"""SigLIP's vision encoder, on which the towers of SmolVLM and Gemma 3 are built."""

from shardctl.shared.models.config import unsupported
from shardctl.shared.models.tensors import vector
from shardctl.shared.models.vision.kind import TowerKind, Weights, bias, dense, layer_norm, patch_embedding
from shardctl.shared.models.vision.tower import CHANNELS, Tower


class SiglipTower(TowerKind):
    """Square tiles of one size, with a learnt embedding for each position."""

    defaults = {  # noqa: RUF012
        "hidden_size": 768,
        "image_size": 224,
        "intermediate_size": 3072,
        "layer_norm_eps": 1e-6,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "patch_size": 16,
    }

    def encoder(self, side: int, merge: int) -> Tower:
        """For tiles with so many pixels along a side. Those that fill no whole patch are ignored."""
        self.vision.require_value("hidden_act", "gelu_pytorch_tanh")
        self.vision.require_value("num_channels", CHANNELS)
        patch = self.size("patch_size")
        if merge < 1 or side < patch or side // patch % merge:
            raise unsupported("vision_config.image_size", f"{side}, in patches of {patch} that are merged by {merge}")
        heads = self.size("num_attention_heads")
        pixel_scale, pixel_offset = self.pixel_factors()
        return Tower(
            kind=self.name,
            patch=patch,
            merge=merge,
            max_rows=(side // patch // merge) ** 2,
            layers=self.size("num_hidden_layers"),
            hidden=self.size("hidden_size"),
            heads=heads,
            head_dim=self.head_dim(heads),
            mlp_width=self.size("intermediate_size"),
            norm_eps=self.vision.required("layer_norm_eps", float),
            output_width=self.text.required("hidden_size", int),
            positions=self.size("image_size") // patch,
            pixel_scale=pixel_scale,
            pixel_offset=pixel_offset,
        )

    @classmethod
    def embedding_weights(cls, tower: Tower) -> Weights:
        prefix = f"{cls.prefixes[0]}embeddings."
        return {
            "patch": patch_embedding(f"{prefix}patch_embedding", tower),
            "patch_bias": bias(f"{prefix}patch_embedding", tower.hidden),
            "positions": vector(f"{prefix}position_embedding", tower.positions**2 * tower.hidden),
        }

    @classmethod
    def layer_weights(cls, tower: Tower, index: int) -> Weights:
        prefix = f"{cls.prefixes[0]}encoder.layers.{index}."
        hidden = tower.hidden
        return {
            **layer_norm("mixer_norm", f"{prefix}layer_norm1", hidden),
            **dense("qkv", [f"{prefix}self_attn.{part}_proj" for part in "qkv"], hidden, hidden),
            **dense("output", [f"{prefix}self_attn.out_proj"], hidden, hidden),
            **layer_norm("feed_forward_norm", f"{prefix}layer_norm2", hidden),
            **dense("up", [f"{prefix}mlp.fc1"], tower.mlp_width, hidden),
            **dense("down", [f"{prefix}mlp.fc2"], hidden, tower.mlp_width),
        }

    @classmethod
    def projector_weights(cls, tower: Tower) -> Weights:
        return layer_norm("norm", f"{cls.prefixes[0]}post_layernorm", tower.hidden)
