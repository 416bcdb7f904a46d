"""What an encoder has before its first layer and after its last."""

from typing import Literal

from msgspec import Struct

from shardctl.shared.models.blocks.base import check_positive
from shardctl.shared.models.tensors import TensorSpec, WeightSpec, gain, linear, norm_bias

ScoreActivation = Literal["identity", "sigmoid"]


class EncoderEnds(Struct, frozen=True, omit_defaults=True):
    """The tables whose rows are added to a token's embedding, the norm of that sum, and a reranker's classifier."""

    positions: int  # the rows of the table of positions
    token_types: int  # likewise
    document_type: int = 0  # the token type of a pair's second text; all other tokens have 0
    # As in RoBERTa: that token has its id as its position, and the others count on from there.
    padding_id: int | None = None
    score_activation: ScoreActivation | None = None  # set if it has a classifier

    def __post_init__(self) -> None:
        check_positive(self, "positions", "token_types")

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1

    def input_weights(self, hidden: int) -> dict[str, WeightSpec]:
        """Those of the first stage, beside the embedding."""
        tables = {"positions": self.positions, "token_types": self.token_types}
        weights = {
            role: WeightSpec((TensorSpec(role, (rows, hidden)),), keep_float32=True) for role, rows in tables.items()
        }
        return weights | {"input_norm": gain("input_norm", hidden)} | norm_bias("input_norm", hidden)

    def classifier_weights(self, hidden: int) -> dict[str, WeightSpec]:
        """Those of the last stage. The score is `score_activation(score(tanh(pooler(x))))`."""
        if self.score_activation is None:
            return {}
        pooler = linear("pooler", [TensorSpec("pooler", (hidden, hidden))], has_bias=True, keep_float32=True)
        return pooler | linear("score", [TensorSpec("score", (1, hidden))], has_bias=True, keep_float32=True)

    def held_weights(self, hidden: int, is_first: bool, is_last: bool) -> int:
        """How many of its weights a shard holds. All of them are float32."""
        weights: list[WeightSpec] = []
        if is_first:
            weights += self.input_weights(hidden).values()
        if is_last:
            weights += self.classifier_weights(hidden).values()
        return sum(tensor.held_weights for weight in weights for tensor in weight.tensors)
