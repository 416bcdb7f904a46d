"""The keywords of a request, checked and converted to the structs that the broker takes."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, TypedDict, TypeVar

import msgspec

from shardctl.shared.durations import parse_keep_alive
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.codec import pack
from shardctl.shared.protocol.options import Options, ServeOptions

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_Struct = TypeVar("_Struct", Options, AnswerFormat, ServeOptions)


class GenerateKwargs(TypedDict, total=False):
    """The keywords of `generate`, `stream` and `submit`. None means the default. docs/python.md explains each."""

    model: str | None
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_window: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: bool | None
    top_logprobs: int | None
    ignore_eos: bool | None
    prefix_cache: bool | None
    kv_cache: bool | None
    speculate: bool | None
    json_schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    suffix: str | None
    keep_alive: float | str | None
    request_id: str | None
    timeout: float | None


def parse_options(keywords: GenerateKwargs, *, echo: bool = False, spell: bool = False) -> Options:
    check_names(keywords, GenerateKwargs.__optional_keys__)
    options = msgspec.structs.replace(build_struct(Options, keywords), echo=echo, spell=spell)
    options.check()
    return options


def parse_answer_format(prompt: Prompt, keywords: GenerateKwargs, continues: bool) -> AnswerFormat:
    is_chat = isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)
    given = {**keywords, "is_chat": is_chat, "continues": continues}
    match keywords.get("tool_choice"):
        case None | "auto" | "none" | "required":
            pass
        case (str() as name) | {"function": {"name": name}} | {"name": name}:
            given |= {"tool_choice": "required", "only_tool": name}
        case other:
            raise InvalidRequestError(f"tool_choice must be auto, none, required or one tool, not {other!r:.80}.")
    answer_format = build_struct(AnswerFormat, given)
    answer_format.check()
    if answer_format.suffix and not isinstance(prompt, str):
        raise InvalidRequestError("suffix needs a prompt that is text.")
    return answer_format


def check_names(keywords: Mapping[str, object], known: Set[str]) -> None:
    if unknown := sorted(keywords.keys() - known):
        raise InvalidRequestError(f"There is no option {unknown[0]!r}.")


def build_struct(kind: type[_Struct], given: Mapping[str, object]) -> _Struct:
    """Make a struct from those of the given values that are its fields."""
    own = {name: value for name, value in given.items() if value is not None and name in kind.__struct_fields__}
    return kind(**{name: _parse_field(kind, name, value) for name, value in own.items()})


def _parse_field(kind: type[_Struct], name: str, value: Any) -> Any:
    try:
        if name == "stop" and isinstance(value, str):
            value = [value]
        if name == "logit_bias" and isinstance(value, Mapping):
            value = [(int(token), bias) for token, bias in value.items()]
        if name == "keep_alive":
            value = parse_keep_alive(value)
        if name == "tools":
            value = list(map(_unwrap_tool, value))
        # By way of the wire's own encoding, so that whatever cannot be sent is refused here.
        # `ServeOptions` needs a name, which the others ignore.
        return getattr(msgspec.msgpack.decode(pack({"name": "", name: value}), type=kind), name)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not valid: {str(error).partition(' - at ')[0]}.") from None


def _unwrap_tool(tool: object) -> object:
    """Take a tool out of OpenAI's `{"type": "function", "function": ...}`, if it is in one."""
    if not isinstance(tool, Mapping):
        return tool
    if tool.get("type") not in (None, "function"):
        raise ValueError(f"only functions are supported, not {tool['type']!r:.80}")
    return tool.get("function", tool)
