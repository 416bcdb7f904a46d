"""Carries the pictures of a chat through its rewritings and its template, as marks in the messages' texts."""

import itertools
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardctl.broker.pictures.tiling import PictureTokens
from shardctl.broker.text.chat_messages import ChatMessage, content_text
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.pictures import is_picture, take_pictures

# With a secret, so that no text can pass for a mark. The picture's index follows it.
_MARK_START = f"picture{secrets.token_hex(8)}"
_MARK = re.compile(rf"{_MARK_START}(\d+);")


class SpeltPictures(NamedTuple):
    """The pictures of one prompt, as text."""

    tokens: PictureTokens
    spellings: Sequence[str]  # for each, what takes the place of its placeholder

    def expand(self, text: str, quoted: str = "") -> str:
        """Spell them out. `quoted` is how the text holds a placeholder that is to stay text."""
        placeholder = self.tokens.placeholder
        pieces = [piece.split(placeholder) for piece in (text.split(quoted) if quoted else [text])]
        found = sum(len(piece) - 1 for piece in pieces)
        count = len(self.spellings)
        if found != count:
            raise InvalidRequestError(
                f"The prompt holds {self.tokens.in_chat} {found} times, and needs it {count}: once for each picture."
            )
        spellings = iter(self.spellings)
        return quoted.join(first + "".join(next(spellings) + after for after in rest) for first, *rest in pieces)


def with_marks(messages: list[dict[Any, Any]], files: Sequence[bytes]) -> tuple[list[dict[Any, Any]], list[bytes]]:
    """Return the messages with a mark for each picture, and the files. Without any, the parts must hold the data."""
    if not files:
        messages, files = take_pictures(messages)
    count = 0

    def mark(part: dict[Any, Any]) -> str:
        nonlocal count
        count += 1
        if count > len(files) or part["type"] != "image":
            raise InvalidRequestError(f"Picture {count} has no file in `pictures`. Send all pictures there, or none.")
        return f"{_MARK_START}{count - 1};"

    def pieces(number: int, parts: list[Any]) -> Iterator[str]:
        for are_pictures, run in itertools.groupby(parts, is_picture):
            if are_pictures:
                yield from map(mark, run)
            else:
                yield content_text(number, list(run))

    marked = []
    for number, message in enumerate(messages, 1):
        content = message.get("content")
        parts = content if isinstance(content, list) else [content]
        has_pictures = any(map(is_picture, parts))
        marked.append(message | {"content": "".join(pieces(number, parts))} if has_pictures else message)
    if count < len(files):
        raise InvalidRequestError(f"Picture {count + 1} has no place in the messages. Each needs a part of type image.")
    return marked, list(files)


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def count_marks(messages: list[ChatMessage]) -> int:
    """Tiles are matched with their tokens by order alone, so this refuses a chat whose rewriting changed it."""
    indexes = [int(index) for message in messages for index in _MARK.findall(message["content"])]
    if indexes != list(range(len(indexes))):
        raise InvalidRequestError(
            "This model's chat template would show the pictures in another order. Put none in a system message, and "
            "send the results of tools in the order of their calls."
        )
    return len(indexes)


def with_pictures(message: ChatMessage, tokens: PictureTokens, template_shows_them: bool) -> ChatMessage:
    """Turn marks into parts, or into the tokens that the template would write. Many show only a user's parts."""
    first, *rest = _MARK.split(message["content"])[::2]
    if not (rest and template_shows_them and message["role"] == "user"):
        return message | {"content": tokens.in_chat.join([first, *rest])}
    parts = [_text_part(first)]
    for text in rest:
        parts += [{"type": "image"}, _text_part(text)]
    return message | {"content": [part for part in parts if part != _text_part("")]}


def with_text_as_part(message: ChatMessage) -> ChatMessage:
    """For a template that takes only lists of parts."""
    return message | {"content": [_text_part(message["content"])]} if isinstance(message["content"], str) else message


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
