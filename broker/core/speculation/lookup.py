"""The proposer that needs no model: it finds the text's last tokens earlier in it, and guesses what followed there."""

from array import array
from bisect import bisect_right

from shardctl.broker.core.speculation.drafts import Draft, DraftKind

# The longer the match, the likelier it is to go on. Each kind is for matches of at least that length.
_MATCH_LENGTHS = (2, 3, 4, 6, 10)
_KINDS = tuple(DraftKind("look-up", prior) for prior in (0.25, 0.4, 0.55, 0.7, 0.9))


def look_up(tokens: "array[int]", count: int) -> list[Draft]:
    """What followed the latest of the longest matches of the end of `tokens`. Empty if there is no match."""
    length, end = _longest_match(tokens)
    if not length:
        return []
    # A match that runs into the end repeats itself.
    following = tokens[end : end + count]
    return [Draft(following[index % len(following)], _kind(length + index)) for index in range(count)]


def _kind(match_length: int) -> DraftKind:
    return _KINDS[bisect_right(_MATCH_LENGTHS, match_length) - 1]


def _longest_match(tokens: "array[int]") -> tuple[int, int]:
    """Its length, and where it ends. A longer match ends no later than a shorter one, so the text is read once."""
    text = tokens.tobytes()
    width = tokens.itemsize
    best = 0, len(tokens) - 1
    for length in _MATCH_LENGTHS:
        ending = text[-length * width :]
        start = text.rfind(ending, 0, best[1] * width)
        while start > 0 and start % width:  # it begins inside a token
            start = text.rfind(ending, 0, start + len(ending) - 1)
        if start < 0:
            break
        best = length, start // width + length
    return best
