"""Turns a line into the body of a request to one of OpenAI's routes, so that the gateway's code can read it."""

from shardctl.cli.answering import system_turn
from shardctl.cli.batch.prompts import PromptLine
from shardctl.cli.options import AnswerOptions
from shardctl.cli.picture_files import user_turn
from shardctl.client.gateway.dialects import openai_chat, openai_completions, openai_responses
from shardctl.client.gateway.handlers import Handler, Json
from shardctl.shared.errors import InvalidRequestError

_CHAT = "/v1/chat/completions"
_COMPLETIONS = "/v1/completions"
_RESPONSES = "/v1/responses"
_HANDLERS: dict[str, Handler] = {
    _CHAT: openai_chat.complete,
    _COMPLETIONS: openai_completions.complete,
    _RESPONSES: openai_responses.respond,
}


def request_of(line: PromptLine, options: AnswerOptions) -> tuple[Handler, Json]:
    if line.problem:
        raise InvalidRequestError(line.problem)
    url, body = _url_and_body(line, options)
    if body.get("echo"):
        raise InvalidRequestError("The field echo is not supported in a batch.")
    body["stream"] = False
    system = body.pop("system", options.system)
    if url == _CHAT:
        body["messages"] = _with_system(body.get("messages"), system)
    elif url == _RESPONSES:
        body = {"instructions": system} | body | {"store": False}
    elif system != options.system:
        raise InvalidRequestError("The field system needs the chat template, and this prompt is raw.")
    else:
        body.setdefault("n_predict", -1)  # no limit of its own, in place of the route's 16 tokens
    return _HANDLERS[url], body


def _url_and_body(line: PromptLine, options: AnswerOptions) -> tuple[str, Json]:
    fields = {name: value for name, value in _given(line.record).items() if name not in line.ids}
    match fields:
        case {"url": str(url), "body": dict(body)} if url in _HANDLERS:
            return url, _given(body)
        case {"url": url, "body": dict()}:
            raise InvalidRequestError(f"The url must be one of {', '.join(_HANDLERS)}, not {url!r:.80}.")
        case {"body": {"messages": _} as body}:
            return _CHAT, _given(dict(body))
        case {"messages": _}:
            return _CHAT, fields
        case {"prompt": ""}:
            raise InvalidRequestError("The prompt is empty.")
        case {"prompt": str()} if options.raw:
            return _COMPLETIONS, fields
        case {"prompt": str(prompt)}:
            del fields["prompt"]
            return _CHAT, fields | {"messages": [user_turn(prompt, options.pictures)]}
    raise InvalidRequestError('Expected a string "prompt", a list of "messages", or a "url" and a "body".')


def _given(fields: Json) -> Json:
    """Data frames write null for a missing value, and then 2.0 for every 2 in that column."""
    given = {name: value for name, value in fields.items() if value is not None}
    whole = {name: int(value) for name, value in given.items() if isinstance(value, float) and value.is_integer()}
    return given | whole


def _with_system(messages: object, system: str | None) -> object:
    """A chat's own system message wins. Whatever is no chat is left for the route to refuse."""
    match messages:
        case [{"role": role}, *_] if role not in ("system", "developer"):
            return [*system_turn(system), *messages]
    return messages
