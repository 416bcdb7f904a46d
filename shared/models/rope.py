"""Rotary position embedding, as data."""

from typing import Literal

from msgspec import Struct

ROPE_AXES = 3  # a row of a picture has a time, a height and a width; for text, all three are the same


class Rope(Struct, frozen=True, omit_defaults=True):
    """A rotary position embedding. The fields after `kind` describe how it is stretched to a longer context."""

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
    # The part of those pairs that turn at all. Unlike `share`, it changes neither the pairing nor the frequencies.
    turning: float = 1.0
    # A pair is two neighbouring dimensions, and not one from each half of the rotated part.
    interleaved: bool = False
    # Of yarn: the range of pairs that are stretched in part is widened to whole pairs.
    truncated: bool = True
    # Of M-RoPE: for each axis, how many pairs turn by it. The axes take turns, and the first has all that are left.
    sections: tuple[int, ...] = ()

    def pairs(self, head_dim: int) -> int:
        """How many pairs of a head's dimensions it rotates."""
        return int(head_dim * self.share) // 2

    def axes(self, head_dim: int) -> list[int]:
        """For each pair, the axis by whose position it turns."""
        axes = [0] * self.pairs(head_dim)
        for axis, count in enumerate(self.sections):
            for pair in range(axis, len(axes), ROPE_AXES)[:count]:
                axes[pair] = axis
        return axes

    def check(self, head_dim: int) -> None:
        pairs = self.pairs(head_dim)
        if self.sections and (len(self.sections) != ROPE_AXES or min(self.sections) < 0):
            raise ValueError(f"its mrope_section is {list(self.sections)}")
        for part in (self.share, self.turning):
            if not 0 < part <= 1 or pairs < 1:
                raise ValueError(f"its partial_rotary_factor is {part}")
        if self.theta <= 1 or min([self.factor, *self.short_factors, *self.long_factors]) <= 0:
            raise ValueError("its rope has a theta or a factor that is too small")
        if self.kind == "longrope" and not pairs == len(self.short_factors) == len(self.long_factors):
            raise ValueError(f"its rope needs {pairs} short and long factors")
        width = self.high_freq_factor - self.low_freq_factor  # yarn's may be 0, which makes its ramp a step
        is_wide = width >= 0 if self.kind == "yarn" else width > 0
        has_range = is_wide and self.low_freq_factor > 0 and self.original_context > 0
        if self.kind in ("llama3", "yarn") and not has_range:
            raise ValueError("its rope's frequency range or original context is empty")
