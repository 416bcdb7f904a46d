"""`generate` and `chat`."""

import contextlib
import dataclasses
import json
import sys
import time
from typing import Annotated

import typer

from shardctl.cli.options import AnswerOptions, BrokerOptions, ServedModel
from shardctl.cli.terminal import say, say_error, stderr, strip_controls, write_answer
from shardctl.cli.text_files import decode_text
from shardctl.client.blocking import Client
from shardctl.client.keywords import Prompt
from shardctl.client.replies import Reply
from shardctl.shared.errors import InvalidRequestError

_CHAT_HELP = "/clear starts again, and /exit or Ctrl-D leaves. Ctrl-C stops an answer."


def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask; - reads standard input.")],
    broker: BrokerOptions,
    answer: AnswerOptions,
    model: ServedModel = None,
) -> None:
    """Answer one prompt on a running cluster."""
    text = read_prompt(prompt)
    with broker.connect() as client:
        _say_if_not_ready(client)
        answer_once(client, text, answer, client.resolve_model(model))


def chat(broker: BrokerOptions, answer: AnswerOptions, model: ServedModel = None) -> None:
    """Have a conversation on a running cluster."""
    check_chat(answer)
    with broker.connect() as client:
        _say_if_not_ready(client)
        converse(client, answer, client.resolve_model(model))


def read_prompt(argument: str) -> str:
    text = decode_text(sys.stdin.buffer.read(), "Standard input") if argument == "-" else argument
    if not text:
        raise InvalidRequestError("The prompt is empty.")
    return text


def check_chat(options: AnswerOptions) -> None:
    if options.raw:
        raise InvalidRequestError("A chat needs the chat template, which --raw turns off. Give a prompt instead.")


def answer_once(client: Client, text: str, options: AnswerOptions, model: str | None = None) -> None:
    _stream(client, text if options.raw else [*_opening(options), {"role": "user", "content": text}], options, model)


def converse(client: Client, options: AnswerOptions, model: str | None = None) -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        say(_CHAT_HELP, "dim")
    history = _opening(options)
    while (line := _read_line()) not in (None, "/exit", "/quit", "/bye"):
        if line == "/clear":
            history = _opening(options)
        elif line in ("/help", "/?"):
            say(_CHAT_HELP, "dim")
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _stream(client, asked, options, model).text}]
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                say("Stopped.", "dim")
            except InvalidRequestError as error:
                if not sys.stdin.isatty():
                    raise
                say_error(error)


def _opening(options: AnswerOptions) -> list[dict[str, str]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def _read_line() -> str | None:
    try:
        if sys.stdin.isatty() and sys.stdout.isatty():
            return input("> ").strip()
        if sys.stdin.isatty():
            stderr.print("> ", end="")
        return input().strip()
    except (EOFError, KeyboardInterrupt) as ending:
        if sys.stdin.isatty():
            stderr.line()  # or the shell's prompt would follow ours
        if isinstance(ending, KeyboardInterrupt):
            raise
        return None
    except UnicodeDecodeError:
        raise InvalidRequestError(f"Standard input is not {sys.stdin.encoding} text.") from None


def _say_if_not_ready(client: Client) -> None:
    for model in client.status()["models"]:
        if model["state"] not in ("ready", "failed"):
            say(model["problem"]["message"] if model["problem"] else f"{model['id']} is {model['state']}.", "dim")


def _stream(client: Client, prompt: Prompt, options: AnswerOptions, model: str | None) -> Reply:
    asked = time.perf_counter()
    arrivals: list[float] = []
    is_line_open = is_thinking = False
    keywords = options.keywords()
    keywords["model"] = model
    try:
        for event in client.stream(prompt, **keywords):
            if event.token is not None:
                arrivals.append(time.perf_counter())
            if event.thinking and not options.json:
                stderr.print(strip_controls(event.thinking), style="dim", end="", soft_wrap=True)
            if is_thinking and (event.text or event.reply):
                stderr.print("\n")
            is_thinking = not (options.json or event.text) and (is_thinking or bool(event.thinking))
            if event.text and not options.json:
                write_answer(event.text)
                is_line_open = not event.text.endswith("\n")
            if event.reply:
                reply = event.reply
    finally:
        if is_line_open:
            write_answer("\n")
    if options.json:
        print(json.dumps(dataclasses.asdict(reply)), flush=True)
    say(_summary(reply, asked, arrivals), "dim")
    return reply


def _summary(reply: Reply, asked: float, arrivals: list[float]) -> str:
    usage = reply.usage
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    parts = [f"{usage.prompt_tokens:,} prompt tokens{cached}"]
    if arrivals:
        parts.append(f"first token after {arrivals[0] - asked:.2f} s")
    if len(arrivals) > 1:
        parts.append(f"{len(arrivals):,} tokens at {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s")
    if reply.finish_reason == "length":
        parts.append("cut off at the limit")
    return ", ".join(parts)
