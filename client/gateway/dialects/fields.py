"""JSON fields as every dialect needs them: parsing a request's, and filling in a response's."""

import secrets
from collections.abc import Iterator, Mapping
from typing import TypeVar

import msgspec
from msgspec import Struct

from shardctl.client.gateway.completion import RequestContext
from shardctl.client.gateway.handlers import Json
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import InvalidRequestError

# Other servers' ways to constrain an answer. Whoever sends one relies on the answer's form.
_CONSTRAINTS = dict.fromkeys(
    ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs", "grammar", "json_schema")
)

_Fields = TypeVar("_Fields", bound=Struct)
_Value = TypeVar("_Value")


def parse_fields(
    kind: type[_Fields], body: Json, context: RequestContext, unsupported: Mapping[str, object], prefix: str = ""
) -> _Fields:
    """Convert a JSON object to a struct, taking null for absent. `prefix` is the object's path, for messages.

    A field that `kind` lacks is ignored, and noted in `context`. `unsupported` has the exceptions, whose missing effect
    would mislead: each is refused unless it has the value given there. None stands for any empty value.
    """
    given = {name: value for name, value in body.items() if value is not None}
    refusable = {**_CONSTRAINTS, **unsupported}
    for name, neutral in refusable.items():
        value = given.pop(name, neutral)
        if neutral is None and value:
            raise InvalidRequestError(f"The field {prefix}{name} is not supported.")
        if neutral is not None and value != neutral:
            only = msgspec.json.encode(neutral).decode()
            raise InvalidRequestError(f"The field {prefix}{name} is supported only as {only}.")
    try:
        parsed = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The request is not valid: {error}.".replace("`$.", f"`{prefix}")) from None
    context.ignored_fields += _unread_fields(parsed, given, prefix)
    return parsed


def _unread_fields(parsed: Struct, given: Json, prefix: str) -> Iterator[str]:
    for name, value in given.items():
        if name not in parsed.__struct_fields__:
            if value is not None:
                yield prefix + name
        elif isinstance(inner := getattr(parsed, name), Struct):
            yield from _unread_fields(inner, value, f"{prefix}{name}.")


def first_given(*values: _Value | None) -> _Value | None:
    """Return the first value that is not None, for a field with several names."""
    return next((value for value in values if value is not None), None)


def sampling_keywords(temperature: float | None, top_p: float | None, top_k: int | None) -> GenerateKwargs:
    """Translate the values that other servers give a meaning: a `top_p` of 0 is greedy, and a `top_k` of -1 is off."""
    return GenerateKwargs(
        temperature=0 if top_p == 0 else temperature, top_p=top_p or None, top_k=0 if top_k == -1 else top_k
    )


def effort_kwargs(effort: object) -> Json:
    """Translate an API's reasoning effort into the variable of those chat templates that have levels."""
    level = "high" if effort in ("xhigh", "max") else effort
    return {"reasoning_effort": level} if level in ("low", "medium", "high") else {}


def non_empty(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
