"""JSON fields as every dialect needs them: parsing a request's, and filling in a response's."""

import secrets
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from shardctl.client.gateway.handlers import Json
from shardctl.shared.errors import InvalidRequestError

_ANY_VALUE = object()

_Fields = TypeVar("_Fields", bound=Struct)


def parse_fields(kind: type[_Fields], body: Json, ignored: Mapping[str, object], prefix: str = "") -> _Fields:
    """Convert a JSON object to a struct, taking null for absent. `prefix` is the object's path, for error messages.

    A field that `kind` lacks might change the answer, so it is refused, unless `ignored` has it with that value.
    """
    given = {name: value for name, value in body.items() if value is not None}
    for name in sorted(given.keys() - set(kind.__struct_fields__)):
        if name not in ignored:
            raise InvalidRequestError(f"The field {prefix}{name:.80} is not supported.")
        if ignored[name] is not _ANY_VALUE and given[name] != ignored[name]:
            only = msgspec.json.encode(ignored[name]).decode()
            raise InvalidRequestError(f"The field {prefix}{name} is supported only as {only}.")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The request is not valid: {error}.".replace("`$.", f"`{prefix}")) from None


def with_any_value(*names: str) -> dict[str, object]:
    """Return entries for `ignored`, for fields that never change the answer."""
    return dict.fromkeys(names, _ANY_VALUE)


def non_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
