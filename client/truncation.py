"""Shortens a chat that is past the context, by dropping its oldest turns."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

# A shortened chat leaves up to this share of the context for the answer.
_ANSWER_SHARE = 0.25

Chat = Sequence[Mapping[str, Any]]


def prompt_limit(context: int, max_tokens: int | None) -> int:
    """Return how many tokens a shortened chat may have, so that there is room to answer it."""
    return context - min(max_tokens or context, int(context * _ANSWER_SHARE))


async def drop_oldest_turns(chat: Chat, fits: Callable[[Chat], Awaitable[bool]]) -> Chat:
    """Drop as few turns as make a chat fit, and at least one. The system messages and the last turn always stay.

    A turn begins at a message of the user's, so a tool call is never parted from its result.
    """
    starts = [index for index, message in enumerate(chat) if message.get("role") == "user"][1:]
    if not starts:
        return chat
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(_from(chat, starts[middle])):
            high = middle
        else:
            low = middle + 1
    return _from(chat, starts[low])


def _from(chat: Chat, start: int) -> Chat:
    system = [message for message in chat[:start] if message.get("role") in ("system", "developer")]
    return [*system, *chat[start:]]
