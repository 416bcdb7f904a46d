"""The part of a multimodal model that turns a picture into rows of hidden state."""

from msgspec import Struct

from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.models.footprint import FLOAT32_BYTES

CHANNELS = 3  # red, green and blue
_VECTOR_PADDING = 15

PerChannel = tuple[float, float, float]


class Tower(Struct, frozen=True, omit_defaults=True):
    """A vision encoder with its projector. It encodes one *tile* at a time: a resized picture, or a crop of one."""

    kind: str  # `idefics3`, `gemma3`, `gemma4` or `qwen3_5`
    patch: int  # the side of a patch, in pixels
    merge: int  # a square of patches with this side becomes one row
    max_rows: int  # of one tile
    is_bidirectional: bool = False  # in the language model, the rows of a tile all see each other

    layers: int = 0
    hidden: int = 0
    heads: int = 0
    head_dim: int = 0
    mlp_width: int = 0
    norm_eps: float = 1e-6
    output_width: int = 0  # the language model's hidden size
    positions: int = 0  # along each axis of its table of position embeddings
    rope_theta: float = 0.0  # 0 if it has no rope
    frames: int = 1  # its patch embedding takes so many frames of a video, and a picture stands for each
    is_gated: bool = False  # its MLPs are
    is_clipped: bool = False  # each product of a layer has stored limits on its inputs and its outputs
    is_standardised: bool = False  # pooled rows are shifted and scaled by stored vectors
    # A pixel's byte is multiplied by the scale, and then the offset is added.
    pixel_scale: PerChannel = (1.0, 1.0, 1.0)
    pixel_offset: PerChannel = (0.0, 0.0, 0.0)

    dtype: Dtype = "f32"  # of its matrices in memory, whatever the language model's
    weight_bytes: int = 0
    projector_weights: int = 0  # in the matrices that each row goes through after the layers

    @property
    def patch_values(self) -> int:
        return CHANNELS * self.patch**2

    @property
    def max_patches(self) -> int:
        return self.max_rows * self.merge**2

    def rows(self, height: int, width: int) -> int:
        """How many a tile of that size becomes."""
        side = self.patch * self.merge
        return (height // side) * (width // side)

    def multiply_adds(self, height: int, width: int) -> int:
        """To encode a tile of that size."""
        rows = self.rows(height, width)
        patches = rows * self.merge**2
        attention_width = self.heads * self.head_dim
        matrices = self.hidden * (4 * attention_width + (3 if self.is_gated else 2) * self.mlp_width)
        attention = 2 * patches * attention_width
        for_each_patch = self.patch_values * self.hidden + self.layers * (matrices + attention)
        return patches * for_each_patch + rows * self.projector_weights

    @property
    def memory_bytes(self) -> int:
        """Its weights, and the activations of its largest tile."""
        attention_width = self.heads * self.head_dim
        # Queries, keys and values; the last two again, head by head and in whole vectors; and what they give.
        attention = 4 * attention_width + 2 * self.heads * (self.head_dim + _VECTOR_PADDING)
        mlp = (2 if self.is_gated else 1) * self.mlp_width
        clipped = self.hidden + attention_width + self.mlp_width if self.is_clipped else 0
        # The hidden state and its norm, two for the projector, and three while the position embeddings are made.
        for_each_patch = self.patch_values + 7 * self.hidden + attention + mlp + clipped
        floats = self.max_patches * for_each_patch + 2 * self.max_rows * self.output_width
        return self.weight_bytes + FLOAT32_BYTES * floats
