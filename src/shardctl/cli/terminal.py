"""Writing to the terminal. Answers go to standard output, and everything else to standard error."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shardctl.shared.errors import ShardctlError

stderr = Console(stderr=True, highlight=False, markup=False, emoji=False)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_controls(text: str) -> str:
    """Remove the characters that a terminal would take for a command."""
    return _CONTROL_CHARACTERS.sub("", text)


def plain_text(value: object, style: str = "") -> Text:
    """Show a value as it is. Names come from other machines, so they must be neither markup nor escape codes."""
    return Text(strip_controls(str(value)), style)


def plain_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain_text, row))
    return table


def write_answer(text: str) -> None:
    if sys.stdout.isatty():
        text = strip_controls(text)
    sys.stdout.write(text)
    sys.stdout.flush()


def say(text: str, style: str | None = None) -> None:
    stderr.print(strip_controls(text), style=style, soft_wrap=True)


def say_error(error: ShardctlError) -> None:
    stderr.print(Text.assemble(("Error: ", "bold red"), strip_controls(str(error))), soft_wrap=True)


def start_logging(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.CRITICAL)
    logging.getLogger("shardctl").setLevel(logging.CRITICAL if level == "off" else level.upper())
    logging.getLogger("uvicorn").setLevel(logging.CRITICAL if level == "off" else logging.ERROR)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # its failures reach the user as ours
