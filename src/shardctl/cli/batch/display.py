"""A batch's progress: a bar on a terminal, and plain lines in a log."""

import time
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, Progress, TextColumn

from shardctl.cli.terminal import say, stderr

_LOG_SECONDS = 10.0
_MAX_NOTES = 10


class BatchDisplay:
    """Counts the lines as they are answered, in whatever order."""

    def __init__(self, done: int, errors: int, total: int) -> None:
        self.errors = errors
        self._done = done
        self._done_earlier = done
        self._total = total
        self._tokens = 0
        self._notes: set[str] = set()
        self._began_at = self._logged_at = time.monotonic()
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal)
        self._task = self._bar.add_task(f"{done:,}/{total:,} lines", total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def note(self, text: str) -> None:
        """Say something once. Only the first few are said, since every line may have one."""
        if text not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(text)
            say(text, "yellow")

    def count(self, number: int, result: dict[str, Any]) -> None:
        self._done += 1
        if "error" in result:
            self.errors += 1
            self.note(f"Line {number:,}: {result['error']}")
        else:
            self._tokens += result["usage"]["completion_tokens"]
        now = time.monotonic()
        text = self._progress(now - self._began_at)
        self._bar.update(self._task, completed=self._done, description=text)
        if not stderr.is_terminal and now - self._logged_at >= _LOG_SECONDS:
            self._logged_at = now
            say(text)

    def _progress(self, seconds: float) -> str:
        left = (self._total - self._done) * seconds / (self._done - self._done_earlier)
        return (
            f"{self._done:,}/{self._total:,} lines  {self.errors:,} bad  {self._tokens / seconds:,.0f} tokens/s  "
            f"{timedelta(seconds=round(left))} left"
        )
