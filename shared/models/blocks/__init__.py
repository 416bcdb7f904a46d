"""The blocks that layers are made of, a file each. docs/extending.md says how to add one."""

from shardctl.shared.models.blocks.attention import Attention
from shardctl.shared.models.blocks.base import Block
from shardctl.shared.models.blocks.encoder import EncoderAttention, EncoderMlp
from shardctl.shared.models.blocks.experts import ClampedSwiglu, Experts, ExpertsBesideMlp
from shardctl.shared.models.blocks.gated_delta import GatedDelta
from shardctl.shared.models.blocks.latent_attention import LatentAttention
from shardctl.shared.models.blocks.layer_embedding import LayerEmbedding
from shardctl.shared.models.blocks.mlp import Activation, Mlp

# The half of a layer that lets a token see earlier ones, and the half that works on each token by itself.
Mixer = Attention | LatentAttention | GatedDelta | EncoderAttention
FeedForward = Mlp | Experts | ExpertsBesideMlp | EncoderMlp

__all__ = [
    "Activation",
    "Attention",
    "Block",
    "ClampedSwiglu",
    "EncoderAttention",
    "EncoderMlp",
    "Experts",
    "ExpertsBesideMlp",
    "FeedForward",
    "GatedDelta",
    "LatentAttention",
    "LayerEmbedding",
    "Mixer",
    "Mlp",
]
