"""Tools' results, as a model can take them. They stay in a chat's history, so refusing one would end the chat."""

from typing import Any

from shardctl.shared.protocol.pictures import is_picture

PICTURE_NOTE = "[A picture was left out, because this model reads only text.]"
_FILE_NOTE = "[A file was left out, because this model cannot read files.]"


def with_readable_results(chat: list[Any], can_see: bool) -> list[Any]:
    """Put a note in place of each file in a tool's result, and of each picture unless the model can see."""
    return [_readable_message(message, can_see) for message in chat]


def _readable_message(message: object, can_see: bool) -> object:
    match message:
        case dict({"role": "tool" | "function", "content": list(parts)}):
            return message | {"content": [_readable_part(part, can_see) for part in parts]}
    return message


def _readable_part(part: object, can_see: bool) -> object:
    match part:
        case {"type": "document" | "file" | "input_file"}:
            return _FILE_NOTE
    return PICTURE_NOTE if is_picture(part) and not can_see else part
