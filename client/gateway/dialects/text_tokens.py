"""Which of an answer's tokens spell its text, as against its thinking, its tool calls and the tags around them."""

from shardctl.client.core.generation import Generation
from shardctl.shared.protocol.messages import Token


class TextTokens:
    """Follows an answer's text as it grows, and finds the tokens of each piece.

    A token may add nothing at once, because it is half a character, or part of a tag, or held back in case it is. So
    such tokens are told apart by their spellings, which the request must have asked for.
    """

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._next = 0  # the index of the first token that has not been looked at

    def take(self, piece: str, opens_block: bool) -> list[Token]:
        """Return the tokens of the next piece of text."""
        tokens = self._generation.tokens
        start = self._next
        missing = len(piece)
        while missing > 0 and self._next < len(tokens):  # the end of an answer may bring text without a token
            missing -= len(tokens[self._next].text)
            self._next += 1
        taken = tokens[start : self._next]
        return taken[_first_of_text(taken, piece) :] if opens_block and taken else taken


def _first_of_text(tokens: list[Token], text: str) -> int:
    """Go back from the first token that adds text, as far as it takes to spell what that one adds."""
    first = next((index for index, token in enumerate(tokens) if token.text), len(tokens) - 1)
    wanted = tokens[first].text or text
    spelling = tokens[first].spellings[0]
    while first > 0 and wanted not in spelling.decode(errors="replace"):
        earlier = tokens[first - 1]
        if earlier.thinking or earlier.calls:
            break
        spelling = earlier.spellings[0] + spelling
        first -= 1
    return first
