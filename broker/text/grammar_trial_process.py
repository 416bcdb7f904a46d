"""The program that compiles untried grammars, so that a crash of the compiler ends nothing else.

It reads a trial as a line of JSON, answers with a line of JSON, and ends when its input does. It imports nothing
of shardctl, so that it starts quickly.
"""

import json
import resource
import signal
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# The default fuel, 200,000, is too little for a bare string with both a pattern and a length, in a large vocabulary.
LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=500_000)
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 4 << 20  # half of the usual, so that what passes here has room to spare in the broker


def _problem(grammar: str, text: str | None, tokenizer: LLTokenizer) -> str:
    if text is None:
        return LLMatcher.validate_grammar(grammar, limits=LIMITS)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.consume_tokens(list(text.encode()))
    matcher.compute_bitmask()
    return matcher.get_error()


def _serve() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin:
        grammar, text, cpu_seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process, even in native code
        print(json.dumps(_problem(grammar, text, tokenizer)[:2000]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the limit is lower already, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
