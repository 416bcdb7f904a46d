"""Reading a prompt and printing an answer, for `generate`, `chat` and `run`."""

import dataclasses
import json
import os
import stat
import sys
import time

from shardctl.cli.options import AnswerOptions
from shardctl.cli.picture_files import user_turn
from shardctl.cli.terminal import say, stderr, strip_controls, write_answer
from shardctl.cli.text_files import decode_text
from shardctl.client.blocking import Client
from shardctl.client.keywords import Prompt
from shardctl.client.replies import Event, Reply
from shardctl.shared.errors import InvalidRequestError


def read_prompt(argument: str, with_input: bool = False) -> str:
    """The argument, or standard input if it is `-`. With `with_input`, standard input follows the argument."""
    if argument == "-":
        text = read_standard_input()
    elif with_input:
        text = f"{argument}\n\n{read_standard_input()}"
    else:
        text = argument
        if _is_input_redirected():  # it stays unread, or a shell loop over lines would lose the rest of them
            say("Standard input is not read. To send it too, put - after the prompt.", "dim")
    if not text:
        raise InvalidRequestError("The prompt is empty.")
    return text


def read_standard_input() -> str:
    return decode_text(sys.stdin.buffer.read(), "Standard input")


def _is_input_redirected() -> bool:
    if sys.stdin is None:  # it is closed
        return False
    mode = os.fstat(sys.stdin.fileno()).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def answer_once(client: Client, text: str, options: AnswerOptions, model: str | None = None) -> None:
    messages = [*system_turn(options.system), user_turn(text, options.pictures)]
    print_answer(client, text if options.raw else messages, options, model)


def system_turn(text: str | None) -> list[dict[str, str]]:
    return [] if text is None else [{"role": "system", "content": text}]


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


def print_answer(client: Client, prompt: Prompt, options: AnswerOptions, model: str | None) -> Reply:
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
    if usage.drafted_tokens:
        parts.append(f"{usage.accepted_tokens:,} of {usage.drafted_tokens:,} drafts right")
    if reply.finish_reason == "length":
        parts.append("cut off at the limit")
    return ", ".join(parts)
