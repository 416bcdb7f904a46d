"""Qwen2 and Qwen2.5."""

from msgspec.structs import replace

from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.family import Family


class Qwen2(Family):
    """The plain transformer, with biases on its queries, keys and values. Its later layers may have a window."""

    model_types = ("qwen2",)
    defaults = Family.defaults | {"sliding_window": 4096, "max_window_layers": 28}

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=True)

    def window(self, index: int) -> int | None:
        if not self.config.flag("use_sliding_window"):
            return None
        return self.stated_window(index, slides_by_default=index >= self.config.required("max_window_layers", int))
