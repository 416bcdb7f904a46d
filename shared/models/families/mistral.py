"""Mistral."""

from shardctl.shared.models.family import Family


class Mistral(Family):
    """The plain transformer, with a sliding window in every layer."""

    model_types = ("mistral",)
    defaults = Family.defaults | {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072}

    def window(self, index: int) -> int | None:
        return self.stated_window(index, slides_by_default=True)
