"""Tries each new grammar in a child process. The compiler is native code, which a schema can crash or keep busy."""

import json
import time

from shardctl.broker.text import grammar_trial_process
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.net.child_processes import ChildEndedError, ChildPool

TRIAL_CPU_SECONDS = 10.0
REQUEST_SECONDS = 60.0  # for all the trials of one request

_COMPILERS = ChildPool(grammar_trial_process.__name__, cache_bytes=2 << 20)


class Trials:
    """The trials of one request, which share a time limit."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + REQUEST_SECONDS

    def problem(self, grammar: str, text: str | None = None) -> str:
        """Say why the grammar does not compile, or why an answer cannot begin with `text`. Empty if all is well."""
        if time.monotonic() >= self._deadline:
            raise InvalidRequestError(f"The schemas take more than {REQUEST_SECONDS:g} s to compile. Send fewer.")
        try:
            return _COMPILERS.ask(json.dumps([grammar, text]).encode(), TRIAL_CPU_SECONDS).decode()
        except ChildEndedError as end:
            if end.ran_out_of_time:
                cause = f"takes more than {TRIAL_CPU_SECONDS:g} s to compile"
            else:
                cause = f"is too complex: its compiler ended with status {end.status}"
            raise InvalidRequestError(f"A schema {cause}. Simplify it.") from None
