"""The rotary embedding's frequencies. In decimal arithmetic, since the C library's pow differs between machines."""

import math
from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.rope import Rope

_TURN = 2 * math.pi
_EXACT = Context(prec=30)


def frequencies(rope: Rope, head_dim: int, context: int) -> NDArray[np.float32]:
    """Radians for each position, for each rotated pair of a head's dimensions."""
    pairs = rope.pairs(head_dim)
    plain = np.array([float(_EXACT.power(Decimal(rope.theta), _EXACT.divide(-i, pairs))) for i in range(pairs)])
    plain[int(pairs * rope.turning) :] = 0
    if rope.kind == "longrope":
        # Chosen by the context that is served: changing over in mid-answer would spoil the cached keys.
        factors = rope.long_factors if context > rope.original_context else rope.short_factors
        return np.asarray(plain / factors, np.float32)
    # For each pair, how much of its plain frequency is kept. The rest is divided by the factor.
    kept = np.ones_like(plain) if rope.kind == "default" else np.zeros_like(plain)
    if rope.kind == "llama3":
        turns = rope.original_context * plain / _TURN
        kept = np.clip((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
    elif rope.kind == "yarn":
        fast = _pair_that_turns(rope.high_freq_factor, rope, pairs)
        slow = _pair_that_turns(rope.low_freq_factor, rope, pairs)
        if rope.truncated:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        kept = 1 - np.clip((np.arange(pairs) - fast) / (slow - fast or 1e-3), 0, 1)
    return np.asarray(kept * plain + (1 - kept) * plain / rope.factor, np.float32)


def _pair_that_turns(turns: float, rope: Rope, pairs: int) -> float:
    """The pair, as a fraction, that makes so many full turns over the original context."""
    return pairs * float(_EXACT.ln(Decimal(rope.original_context / turns / _TURN)) / _EXACT.ln(Decimal(rope.theta)))
