"""A model's architecture as data. `config.py` reads it from a checkpoint."""

from typing import Literal

from msgspec import Struct


class Rope(Struct, frozen=True, omit_defaults=True):
    """Rotary position embedding. The fields after `kind` describe how it is stretched to a longer context."""

    theta: float
    kind: Literal["default", "linear", "llama3", "yarn", "longrope"] = "default"
    factor: float = 1.0
    # Pairs that turn less often than the first in the original context are stretched, and above the second are not.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_context: int = 0
    # Of longrope, for each pair: within the original context, and for a longer one.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    # Multiplies the cosines and sines.
    magnitude: float = 1.0
    # The part of each head that is rotated.
    share: float = 1.0


class Experts(Struct, frozen=True):
    """Each token passes through the `active` best of `count` MLPs. With `normalised`, their weights add up to 1."""

    count: int
    active: int
    normalised: bool = True


class Architecture(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The defaults are Llama's. With experts, `mlp` is the size of one."""

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocabulary: int
    max_context: int
    norm_eps: float
    rope: Rope
    tied_head: bool
    activation: Literal["silu", "gelu_tanh"] = "silu"
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    # An RMS norm on each head's query and key.
    qk_norm: bool = False
    # An RMS norm on what attention and the MLP add to the hidden state.
    output_norms: bool = False
    # Added to every norm's stored gain.
    gain_offset: float = 0.0
    embedding_scale: float = 1.0
    # Scores are divided by its square root. 0 stands for `head_dim`.
    score_divisor: float = 0.0
    # These layers see only the last `window` tokens, and may have a rope of their own.
    sliding_layers: tuple[int, ...] = ()
    window: int = 0
    sliding_rope: Rope | None = None
    experts: Experts | None = None

    def __post_init__(self) -> None:
        sizes = ("layers", "hidden", "heads", "kv_heads", "head_dim", "mlp", "vocabulary", "max_context")
        for size in (*sizes, *["window"] * bool(self.sliding_layers)):
            if getattr(self, size) < 1:
                raise ValueError(f"its size `{size}` is {getattr(self, size)}")
        if self.heads % self.kv_heads:
            raise ValueError(f"its {self.heads} attention heads do not divide among {self.kv_heads} key-value heads")
        if self.experts and not 1 <= self.experts.active <= self.experts.count:
            raise ValueError(f"it uses {self.experts.active} of {self.experts.count} experts")
        if self.score_divisor < 0 or self.norm_eps < 0:
            raise ValueError("its attention scalar or its norms' epsilon is negative")
        for rope in filter(None, (self.rope, self.sliding_rope)):
            self._check_rope(rope)

    @property
    def layer_count(self) -> int:
        return self.layers

    def window_of(self, layer: int) -> int:
        """How many tokens a query sees at most, its own included."""
        return self.window if layer in self.sliding_layers else self.max_context

    def rope_of(self, layer: int) -> Rope:
        return self.sliding_rope if self.sliding_rope and layer in self.sliding_layers else self.rope

    def rotated_pairs(self, rope: Rope) -> int:
        return int(self.head_dim * rope.share) // 2

    def _check_rope(self, rope: Rope) -> None:
        pairs = self.rotated_pairs(rope)
        if not 0 < rope.share <= 1 or pairs < 1:
            raise ValueError(f"its partial_rotary_factor is {rope.share}")
        if min(rope.theta - 1, rope.factor, *rope.short_factors, *rope.long_factors) <= 0:
            raise ValueError("its rope has a theta or a factor that is too small")
        if rope.kind == "longrope" and not pairs == len(rope.short_factors) == len(rope.long_factors):
            raise ValueError(f"its rope needs {pairs} short and long factors")
        if rope.kind in ("llama3", "yarn") and not (
            0 < rope.low_freq_factor < rope.high_freq_factor and rope.original_context > 0
        ):
            raise ValueError("its rope's frequency range or original context is empty")
