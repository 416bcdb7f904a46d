"""The tower of Gemma 4."""

from shardctl.shared.models.config import unsupported
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, vector
from shardctl.shared.models.vision.kind import TowerKind, Weights, dense, parameter, patch_embedding
from shardctl.shared.models.vision.tower import Tower

_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_NORM_GROUP = 32  # the RMS norm takes so many values at a time


class Gemma4Tower(TowerKind):
    """Tiles of any shape, and layers like its language model's: RMS norms, gated MLPs, and no biases.

    Its projector takes the mean of a square of patches, and then has a norm without a gain and one matrix.
    """

    name = "gemma4"
    model_types = ("gemma4",)
    defaults = {  # noqa: RUF012
        "head_dim": 64,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 16,
        "num_key_value_heads": 12,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 10_240,
        "rms_norm_eps": 1e-6,
    }
    processor_defaults = TowerKind.processor_defaults | {
        "do_normalize": False,
        "image_mean": 0.0,
        "image_std": 1.0,
        "max_soft_tokens": 280,
    }
    prefixes = ("vision_tower.",)
    has_patch_convolution = False

    def tower(self) -> Tower:
        heads = self.size("num_attention_heads")
        self.vision.require_value("num_key_value_heads", heads)
        self.vision.require_value("hidden_activation", "gelu_pytorch_tanh")
        merge = self.size("pooling_kernel_size")
        max_rows = self.processor.required("max_soft_tokens", int)
        if (hidden := self.size("hidden_size")) % _NORM_GROUP:
            raise unsupported("vision_config.hidden_size", hidden)
        if max_rows < 1:
            raise unsupported("max_soft_tokens", max_rows)
        scale, offset = self.pixel_factors()
        return Tower(
            kind=self.name,
            patch=self.size("patch_size"),
            merge=merge,
            max_rows=max_rows,
            is_bidirectional=self.text.optional("use_bidirectional_attention", str) == "vision",
            layers=self.size("num_hidden_layers"),
            hidden=hidden,
            heads=heads,
            head_dim=self.size("head_dim"),
            mlp_width=self.size("intermediate_size"),
            norm_eps=self.vision.required("rms_norm_eps", float),
            output_width=self.text.required("hidden_size", int),
            positions=self.size("position_embedding_size"),
            rope_theta=self.rope_theta(100.0),
            is_gated=True,
            is_clipped=self.vision.flag("use_clipped_linears"),
            is_standardised=self.vision.flag("standardize"),
            # The model itself goes on from the processor's values, and maps 0 to -1 and 1 to 1.
            pixel_scale=(2 * scale[0], 2 * scale[1], 2 * scale[2]),
            pixel_offset=(2 * offset[0] - 1, 2 * offset[1] - 1, 2 * offset[2] - 1),
        )

    @classmethod
    def embedding_weights(cls, tower: Tower) -> Weights:
        """Of each axis's table, only as much as the narrowest tile can reach."""
        name = "vision_tower.patch_embedder.position_embedding_table"
        axis = tower.positions * tower.hidden
        reached = min(tower.positions, tower.max_rows * tower.merge) * tower.hidden
        tables = (TensorSpec(name, (2 * axis,), range(start, start + reached), suffix="") for start in (0, axis))
        return {
            "patch": patch_embedding("vision_tower.patch_embedder.input_proj", tower),
            "positions": WeightSpec(tuple(tables)),
        }

    @classmethod
    def layer_weights(cls, tower: Tower, index: int) -> Weights:
        prefix = f"vision_tower.encoder.layers.{index}."
        hidden = tower.hidden
        attention_width = tower.heads * tower.head_dim

        def clippable(name: str, module: str, outputs: int, inputs: int) -> Weights:
            weights = dense(name, [f"{prefix}{module}.linear"], outputs, inputs, has_bias=False)
            if tower.is_clipped:
                limits = (TensorSpec(f"{prefix}{module}.{limit}", (1,), suffix="") for limit in _LIMITS)
                weights[f"{name}_limits"] = WeightSpec(tuple(limits))
            return weights

        return {
            "mixer_norm": vector(f"{prefix}input_layernorm", hidden),
            **clippable("query", "self_attn.q_proj", attention_width, hidden),
            **clippable("key", "self_attn.k_proj", attention_width, hidden),
            **clippable("value", "self_attn.v_proj", attention_width, hidden),
            "query_norm": vector(f"{prefix}self_attn.q_norm", tower.head_dim),
            "key_norm": vector(f"{prefix}self_attn.k_norm", tower.head_dim),
            **clippable("output", "self_attn.o_proj", hidden, attention_width),
            "mixer_output_norm": vector(f"{prefix}post_attention_layernorm", hidden),
            "feed_forward_norm": vector(f"{prefix}pre_feedforward_layernorm", hidden),
            **clippable("gate", "mlp.gate_proj", tower.mlp_width, hidden),
            **clippable("up", "mlp.up_proj", tower.mlp_width, hidden),
            **clippable("down", "mlp.down_proj", hidden, tower.mlp_width),
            "feed_forward_output_norm": vector(f"{prefix}post_feedforward_layernorm", hidden),
        }

    @classmethod
    def projector_weights(cls, tower: Tower) -> Weights:
        module = "embed_vision.embedding_projection"
        weights = dense("projection", [module], tower.output_width, tower.hidden, has_bias=False)
        if tower.is_standardised:
            weights["mean"] = parameter("vision_tower.std_bias", tower.hidden)
            weights["scale"] = parameter("vision_tower.std_scale", tower.hidden)
        return weights
