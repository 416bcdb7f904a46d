"""The program that compiles untried grammars, so that a crash of the compiler ends nothing else."""

import json
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shardctl.shared.net.child_processes import serve_parent

# The default fuel, 200,000, is too little for a bare string with both a pattern and a length, in a large vocabulary.
LIMITS = LLParserLimits(verbose_errors=False, step_lexer_fuel=500_000)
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

    def answer_to(trial: bytes) -> bytes:
        grammar, text = json.loads(trial)
        return _problem(grammar, text, tokenizer)[:2000].encode()

    serve_parent(answer_to)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
