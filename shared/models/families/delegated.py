"""The families that only the `mlx` engine runs, through mlx-lm's own classes."""

from msgspec.structs import replace

from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Activation
from shardctl.shared.models.family import Family
from shardctl.shared.models.rope import Rope

_TIED_BY_DEFAULT = ("cohere", "cohere2", "ernie4_5", "gemma", "smollm3", "starcoder2")


class Delegated(Family):
    """A family of which only the sizes are read, for the planner. The engine reads and checks the rest of its config.

    Each is listed because a test shows that a split of it equals the whole.
    """

    model_types = (
        "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "glm4", "helium", "internlm3", "mimo",
        "nemotron", "olmo2", "olmo3", "seed_oss", "smollm3", "stablelm", "starcoder2",
    )  # fmt: skip
    delegated_to = "mlx"
    defaults = Family.defaults | {"tie_word_embeddings": None}

    def check(self) -> None:
        pass

    def architecture(self) -> Architecture:
        sizes = super().architecture()
        return replace(sizes, tied_head=self.config.get("tie_word_embeddings", sizes.family in _TIED_BY_DEFAULT))

    def rope(self) -> Rope:
        return Rope(theta=10_000.0)

    def activation(self) -> Activation:
        return "silu"
