"""Pictures from a user's files, for `--image` and `/image`."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.codec import MAX_PICTURE_BYTES
from shardctl.shared.protocol.pictures import picture_part


def read_picture(name: str) -> bytes:
    if name.startswith(("http://", "https://")):
        raise InvalidRequestError(f"{name} is a URL, and shardctl fetches none. Download it, and give the file.")
    try:
        with _path_of(name).open("rb") as file:
            content = file.read(MAX_PICTURE_BYTES + 1)
    except OSError as error:
        raise InvalidRequestError(f"The picture {name} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InvalidRequestError(f"{name!r} is not the name of a file.") from None
    if not content:
        raise InvalidRequestError(f"The picture {name} is empty.")
    if len(content) > MAX_PICTURE_BYTES:
        raise InvalidRequestError(f"The picture {name} is over the limit of {format_bytes(MAX_PICTURE_BYTES)}.")
    return content


def typed_paths(line: str) -> list[str]:
    """Return the files on a line: one name as it is, or any number as a terminal quotes those that are dragged in."""
    if _exists(line):
        return [line]
    try:
        words = shlex.split(line, posix=os.name == "posix")
    except ValueError:  # a lone quote is part of a name
        return [line]
    is_one_bare_name = words == line.split() and not _exists(words[0])
    return [line] if is_one_bare_name else [word.strip('"') for word in words]


def user_turn(text: str, pictures: Sequence[bytes]) -> dict[str, Any]:
    content = [*map(picture_part, pictures), {"type": "text", "text": text}] if pictures else text
    return {"role": "user", "content": content}


def _path_of(name: str) -> Path:
    if name.startswith("file://"):
        return Path(url2pathname(urlsplit(name).path))
    return Path(os.path.expanduser(name))  # noqa: PTH111  (Path's own raises for a name such as ~draft.png)


def _exists(name: str) -> bool:
    try:
        return _path_of(name).exists()
    except (OSError, ValueError):
        return False
