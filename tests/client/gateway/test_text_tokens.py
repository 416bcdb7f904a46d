"""Which tokens a response's text gives log-probabilities for."""

from types import SimpleNamespace

import pytest

from shardctl.client.gateway.dialects.text_tokens import TextTokens
from shardctl.shared.protocol.answer_format import ToolCallDelta
from shardctl.shared.protocol.messages import Token


def token(spelling, text="", **parts):
    return Token("id", 0, 0, text, -1.0, spellings=(spelling,), **parts)


THOUGHT = [token(b"<think>"), token(b"Hi", thinking="Hi"), token(b"\n"), token(b"</think>"), token(b"\n\n")]
NO_THOUGHT = [token(b"<think>"), token(b"\n\n"), token(b"</think>"), token(b"\n\n")]
CALL = [token(b"\n"), token(b"<tool_call>"), token(b'{"name'), token(b"{}", calls=(ToolCallDelta(0, "f", "{}"),))]
WORDS = [token(b"Hi", "Hi"), token(b"\n"), token(b"you", "\nyou")]
SPLIT_CHARACTER = [token(b"\xc3"), token(b"\xa9", "é"), token(b"h", "h")]


@pytest.mark.parametrize("before", [[], THOUGHT, NO_THOUGHT])
@pytest.mark.parametrize("text", [WORDS, SPLIT_CHARACTER])
@pytest.mark.parametrize("after", [[], CALL])
def test_tags_thinking_and_calls_are_left_out(before, text, after):
    pieces = [each.text for each in text if each.text]
    for arrivals in (pieces, ["".join(pieces)]):
        finder = TextTokens(SimpleNamespace(tokens=[*before, *text, *after]))
        found = [finder.take(piece, opens_block=index == 0) for index, piece in enumerate(arrivals)]
        assert [b"".join(each.spellings[0] for each in tokens).decode() for tokens in found] == arrivals


def test_text_that_is_held_back_to_the_end_has_its_tokens():
    held = [token(b"<"), token(b"tool")]
    assert TextTokens(SimpleNamespace(tokens=[*THOUGHT, *held])).take("<tool", opens_block=True) == held
    assert TextTokens(SimpleNamespace(tokens=[*WORDS, *held])).take("Hi\nyou<tool", opens_block=True) == WORDS + held
