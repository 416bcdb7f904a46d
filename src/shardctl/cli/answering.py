"""Reading prompts and printing answers, for `generate`, `chat` and `run`."""

import contextlib
import dataclasses
import json
import sys
import time

from shardctl.cli.options import AnswerOptions
from shardctl.cli.terminal import say, say_error, stderr, strip_controls, write_answer
from shardctl.cli.text_files import decode_text
from shardctl.client.blocking import Client
from shardctl.client.keywords import Prompt
from shardctl.client.replies import Event, Reply
from shardctl.shared.errors import InvalidRequestError

_CHAT_HELP = "/clear starts again, and /exit or Ctrl-D leaves. Ctrl-C stops an answer."


def read_prompt(argument: str) -> str:
    text = decode_text(sys.stdin.buffer.read(), "Standard input") if argument == "-" else argument
    if not text:
        raise InvalidRequestError("The prompt is empty.")
    return text


def check_chat_options(options: AnswerOptions) -> None:
    if options.raw:
        raise InvalidRequestError("A chat needs the chat template, which --raw turns off. Give a prompt instead.")


def answer_once(client: Client, text: str, options: AnswerOptions, model: str | None = None) -> None:
    messages = [*_new_history(options), {"role": "user", "content": text}]
    _print_answer(client, text if options.raw else messages, options, model)


def run_chat(client: Client, options: AnswerOptions, model: str | None = None) -> None:
    """Answer each line of standard input in turn. On a terminal, Ctrl-C or a refusal ends only that turn."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        say(_CHAT_HELP, "dim")
    history = _new_history(options)
    while (line := _read_line()) not in (None, "/exit", "/quit", "/bye"):
        if line == "/clear":
            history = _new_history(options)
        elif line in ("/help", "/?"):
            say(_CHAT_HELP, "dim")
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                reply = _print_answer(client, messages, options, model)
                history = [*messages, {"role": "assistant", "content": reply.text}]
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                say("Stopped.", "dim")
            except InvalidRequestError as error:
                if not sys.stdin.isatty():
                    raise
                say_error(error)


def _new_history(options: AnswerOptions) -> list[dict[str, str]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def _read_line() -> str | None:
    """Prompt for a line, and return None at the end of the input."""
    try:
        if sys.stdin.isatty() and sys.stdout.isatty():
            return input("> ").strip()
        if sys.stdin.isatty():
            stderr.print("> ", end="")
        return input().strip()
    except (EOFError, KeyboardInterrupt) as error:
        if sys.stdin.isatty():
            stderr.line()  # or the shell's prompt would follow ours
        if isinstance(error, KeyboardInterrupt):
            raise
        return None
    except UnicodeDecodeError:
        raise InvalidRequestError(f"Standard input is not {sys.stdin.encoding} text.") from None


class _EventPrinter:
    """Prints an answer as it streams: its thinking dimmed on standard error, and its text on standard output."""

    def __init__(self) -> None:
        self._is_thinking = False
        self._is_line_open = False

    def print(self, event: Event) -> None:
        if event.thinking:
            stderr.print(strip_controls(event.thinking), style="dim", end="", soft_wrap=True)
        if self._is_thinking and (event.text or event.reply):
            stderr.print("\n")
        if event.text:
            write_answer(event.text)
            self._is_thinking = False
            self._is_line_open = not event.text.endswith("\n")
        elif event.thinking:
            self._is_thinking = True

    def end_line(self) -> None:
        if self._is_line_open:
            write_answer("\n")


def _print_answer(client: Client, prompt: Prompt, options: AnswerOptions, model: str | None) -> Reply:
    started = time.perf_counter()
    arrivals: list[float] = []
    printer = _EventPrinter()
    keywords = options.keywords()
    keywords["model"] = model
    try:
        for event in client.stream(prompt, **keywords):
            if event.token is not None:
                arrivals.append(time.perf_counter())
            if not options.json:
                printer.print(event)
            if event.reply:
                reply = event.reply
    finally:
        printer.end_line()
    if options.json:
        print(json.dumps(dataclasses.asdict(reply)), flush=True)
    say(_summary(reply, started, arrivals), "dim")
    return reply


def _summary(reply: Reply, started: float, arrivals: list[float]) -> str:
    usage = reply.usage
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    parts = [f"{usage.prompt_tokens:,} prompt tokens{cached}"]
    if arrivals:
        parts.append(f"first token after {arrivals[0] - started:.2f} s")
    if len(arrivals) > 1:
        speed = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
        parts.append(f"{len(arrivals):,} tokens at {speed:.1f} tokens/s")
    if reply.finish_reason == "length":
        parts.append("cut off at the limit")
    return ", ".join(parts)
