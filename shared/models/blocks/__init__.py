"""The blocks that layers are made of, a file each. docs/extending.md says how to add one."""

from shardctl.shared.models.blocks.attention import Attention
from shardctl.shared.models.blocks.base import Block
from shardctl.shared.models.blocks.experts import Experts
from shardctl.shared.models.blocks.mlp import Activation, Mlp

# The half of a layer that lets a token see earlier ones, and the half that works on each token by itself.
Mixer = Attention
FeedForward = Mlp | Experts

__all__ = ["Activation", "Attention", "Block", "Experts", "FeedForward", "Mixer", "Mlp"]
