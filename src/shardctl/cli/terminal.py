"""Answers go to standard output, and everything else to standard error."""

import logging
import os
import re
import sys

from rich.console import Console
from rich.text import Text

from shardctl.shared.errors import ShardctlError

stderr = Console(stderr=True, highlight=False, markup=False, emoji=False)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_controls(text: str) -> str:
    """Without what a terminal would take for a command."""
    return _CONTROL_CHARACTERS.sub("", text)


def write_answer(text: str) -> None:
    text = strip_controls(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, errors="replace").decode(encoding))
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
