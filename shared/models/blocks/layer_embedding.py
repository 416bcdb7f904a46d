"""Per-layer embeddings, as in the small Gemma 4 models."""

from shardctl.shared.models.blocks.base import Block, check_positive
from shardctl.shared.models.blocks.mlp import Activation
from shardctl.shared.models.tensor_parallel import WHOLE, Rank
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain, linear


class LayerEmbedding(Block, frozen=True, tag="layer_embedding"):
    """A third block of a layer, which brings the token itself back in. So every stage holds the model's embedding.

    inputs = (rms_norm(projection(embedded token) / sqrt(hidden)) + table[token] * sqrt(width)) / sqrt(2)
    hidden = hidden + rms_norm(output(activation(gate(hidden)) * inputs))
    """

    width: int
    vocabulary: int  # the rows of its table
    activation: Activation
    pad_token: int = 0  # the row of its table that the rows of a picture take

    def __post_init__(self) -> None:
        check_positive(self, "width", "vocabulary")
        if not 0 <= self.pad_token < self.vocabulary:
            raise ValueError(f"its pad_token_id is {self.pad_token}")

    def weights(self, hidden: int, rank: Rank = WHOLE) -> dict[str, WeightSpec]:
        """The gain of `token_norm` includes the division by the root of 2."""
        table = TensorSpec("token_table", (self.vocabulary, self.width), layer_axis=1)
        return {
            **linear("token_table", [table], read_share=0),
            **linear("token_projection", [TensorSpec("token_projection", (self.width, hidden), layer_axis=0)]),
            **linear("token_gate", [TensorSpec("token_gate", (self.width, hidden))]),
            **linear("token_output", [TensorSpec("token_output", (hidden, self.width))]),
            "token_norm": gain("token_norm", self.width, scale=2**-0.5),
            "token_output_norm": gain("token_output_norm", hidden),
        }

    @property
    def table_scale(self) -> float:
        """Multiplies a row of its table, and includes the division by the root of 2."""
        return float((self.width / 2) ** 0.5)

    def scratch_floats(self, hidden: int) -> int:
        return 3 * self.width + hidden
