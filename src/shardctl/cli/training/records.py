"""The lines of a file of examples: those that `eval` takes, and prompts with completions."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, TypeGuard

from shardctl.cli.documents import Document, split_text
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import InvalidRequestError

_PICTURE_PARTS = ("image", "image_url", "input_image")


def read_example(location: str, record: Any, field: str) -> Iterator[Document]:
    """A null counts as a missing key, since tables are exported with every column in every line."""
    if isinstance(record, str):
        record = {field: record}
    given = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
    if _has_pictures(given):
        raise InvalidRequestError(f"{location}: this has a picture, and only text can be trained on.")
    content = given.get(field, given.get("messages"))
    if content == "":
        yield Document(location, "")
    elif isinstance(content, str):
        yield from split_text(location, content)
    elif _is_chat(content):
        yield Document(location, content, keywords=_template_keywords(location, given))
    elif content is None and {"prompt", "completion"} <= given.keys():
        yield _read_pair(location, given)
    else:
        raise InvalidRequestError(
            f'{location}: expected an object with a string "{field}", a list of "messages", or a "prompt" and a '
            '"completion". --field names another key for the text.'
        )


def as_chat(document: Document) -> Document:
    """Make a text with a completion a question with its answer."""
    if document.completion is None:
        return document
    chat = [*_as_messages(document.content, "user"), *_as_messages(document.completion, "assistant")]
    return Document(document.location, chat, keywords=document.keywords)


def digest_of(documents: list[Document]) -> str:
    """The same for the same examples, wherever their file lies and however it is saved."""
    digest = hashlib.sha256()
    for document in documents:
        parts = [document.content, document.completion, document.keywords]
        digest.update(json.dumps(parts, sort_keys=True).encode())
    return digest.hexdigest()


def _read_pair(location: str, given: dict[str, Any]) -> Document:
    for key in ("prompt", "completion"):
        if not (isinstance(given[key], str) or _is_chat(given[key])):
            raise InvalidRequestError(f'{location}: "{key}" must be a string or a list of messages.')
        if isinstance(given[key], str) and not given[key].strip():
            raise InvalidRequestError(f'{location}: "{key}" is empty.')
    prompt = given["prompt"]
    completion = given["completion"]
    keywords = _template_keywords(location, given)
    if isinstance(prompt, str) and isinstance(completion, str):
        return Document(location, prompt, completion, keywords)
    context = [message | {"weight": 0} for message in _as_messages(prompt, "user")]
    return Document(location, context + _as_messages(completion, "assistant"), keywords=keywords)


def _as_messages(given: str | list[dict[str, Any]], role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": given}] if isinstance(given, str) else given


def _template_keywords(location: str, given: dict[str, Any]) -> GenerateKwargs:
    tools = given.get("tools")
    if isinstance(tools, str):  # as tables hold them
        try:
            tools = json.loads(tools or "null")
        except (ValueError, RecursionError):
            raise InvalidRequestError(f'{location}: "tools" must be a list of functions.') from None
    return GenerateKwargs(tools=tools, chat_template_kwargs=given.get("chat_template_kwargs"))


def _is_chat(value: object) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(message, dict) for message in value)


def _has_pictures(given: dict[str, Any]) -> bool:
    messages = [message for value in given.values() if _is_chat(value) for message in value]
    parts = [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]
    if any(isinstance(part, dict) and part.get("type") in _PICTURE_PARTS for part in parts):
        return True
    return any(holder.get("image") or holder.get("images") for holder in (given, *messages))
