"""A conversation on standard input, for `chat` and `run`."""

import asyncio
import contextlib
import re
import sys

from shardctl.cli.answering import print_answer, system_turn
from shardctl.cli.options import AnswerOptions
from shardctl.cli.picture_files import read_picture, typed_paths, user_turn
from shardctl.cli.terminal import say, say_error, stderr
from shardctl.client.admin import AdminClient
from shardctl.client.truncation import Chat, drop_oldest_turns, prompt_limit
from shardctl.client.waiting import is_opened
from shardctl.shared.errors import ContextLengthError, InvalidRequestError

_QUOTES = '"""'
_HELP = (
    f"{_QUOTES} begins and ends a message of several lines. /image FILE adds a picture to the next message, "
    "/system TEXT sets the system prompt, /clear starts again, and /exit or Ctrl-D leaves. Ctrl-C stops an answer."
)
_EXITS = ("/exit", "/quit", "/bye")
# A path such as /usr/bin is no command.
_COMMAND = re.compile(r"(/[a-zA-Z?]+)(?:\s+(.*))?")


def check_chat_options(options: AnswerOptions) -> None:
    if options.raw:
        raise InvalidRequestError("A chat needs the chat template, which --raw turns off. Give a prompt instead.")


def run_chat(client: AdminClient, options: AnswerOptions, model: str | None = None) -> None:
    """Answer each message of standard input in turn. On a terminal, Ctrl-C or a refusal ends only that turn."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and history)
        say(_HELP, "dim")
    conversation = _Conversation(client, options, model)
    while (line := _read_line("> ")) is not None and line.strip() not in _EXITS:
        try:
            conversation.take(line)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("Stopped.", "dim")
        except InvalidRequestError as error:
            if not sys.stdin.isatty():
                raise
            say_error(error)


class _Conversation:
    """The turns so far, and what each line does to them."""

    def __init__(self, client: AdminClient, options: AnswerOptions, model: str | None) -> None:
        self._client = client
        self._options = options
        self._model = model
        self._system = options.system
        self._turns: Chat = []
        self._pictures = list(options.pictures)  # for the next message

    def take(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line.strip()):
            self._obey(command[1], command[2] or "")
        elif text := _whole_text(line):
            self._answer(text)

    def _answer(self, question: str) -> None:
        system = system_turn(self._system)
        chat: Chat = [*system, *self._turns, user_turn(question, self._pictures)]
        self._pictures = []  # even if the answer fails, since a picture may be the cause
        try:
            reply = print_answer(self._client, chat, self._options, self._model)
        except ContextLengthError:
            if not self._turns:
                raise
            kept = self._shortened(chat)
            reply = print_answer(self._client, kept, self._options, self._model)
            dropped = len(chat) - len(kept)
            say(f"The chat outgrew the model's context, so its oldest {dropped:,} messages were dropped.", "dim")
            chat = kept
        self._turns = [*chat[len(system) :], {"role": "assistant", "content": reply.text}]

    def _shortened(self, chat: Chat) -> Chat:
        served = self._client.find_model(self._model)
        limit = prompt_limit(served.context or 0, self._options.max_tokens)
        count_only = self._options.keywords() | {"model": served.id, "max_tokens": 0}

        def fits(shorter: Chat) -> bool:
            try:
                return len(self._client.generate(shorter, **count_only).prompt_ids) <= limit
            except ContextLengthError:
                return False

        return asyncio.run(drop_oldest_turns(chat, lambda shorter: asyncio.to_thread(fits, shorter)))

    def _obey(self, command: str, argument: str) -> None:
        if command == "/system":
            self._system = _whole_text(argument) or None
            say("The system prompt is set." if self._system else "The system prompt is removed.", "dim")
        elif command == "/image":
            self._add_pictures(argument)
        elif command not in ("/clear", "/help", "/?", *_EXITS):
            raise InvalidRequestError(f"There is no command {command}; /help lists them. To send it, use {_QUOTES}.")
        elif argument:
            raise InvalidRequestError(f"{command} takes nothing after it.")
        elif command == "/clear":
            self._turns = []
            self._pictures = []
        else:
            say(_HELP, "dim")

    def _add_pictures(self, argument: str) -> None:
        if not argument:
            raise InvalidRequestError("/image needs a file, as in /image ~/photo.jpg.")
        served = self._client.find_model(self._model)
        if is_opened(served) and not served.can_see:
            raise InvalidRequestError(f"{served.id} cannot see pictures.")
        self._pictures += [read_picture(path) for path in typed_paths(argument)]
        count = len(self._pictures)
        say(f"The next message will have {count} {'picture' if count == 1 else 'pictures'}.", "dim")


def _whole_text(first_line: str) -> str:
    """The line itself, or, if it opens with quotes, all that comes before the line's end that closes them."""
    if not first_line.lstrip().startswith(_QUOTES):
        return first_line.strip()
    lines = [first_line.lstrip().removeprefix(_QUOTES)]
    while not lines[-1].rstrip().endswith(_QUOTES):
        line = _read_line("... ")
        if line is None:
            raise InvalidRequestError(f"The input ended before the closing {_QUOTES}.")
        lines.append(line)
    return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")


def _read_line(prompt: str) -> str | None:
    """Prompt for a line, and return None at the end of the input."""
    try:
        if sys.stdin.isatty() and sys.stdout.isatty():
            return input(prompt)
        if sys.stdin.isatty():
            stderr.print(prompt, end="")
        return input().removesuffix("\r")
    except (EOFError, KeyboardInterrupt) as error:
        if sys.stdin.isatty():
            stderr.line()  # or the shell's prompt would follow ours
        if isinstance(error, KeyboardInterrupt):
            raise
        return None
    except UnicodeDecodeError:
        raise InvalidRequestError(f"Standard input is not {sys.stdin.encoding} text.") from None
