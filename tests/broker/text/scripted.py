"""A model that writes what a test tells it to, in one row's format, between the real grammar and the real parser."""

from functools import cache
from pathlib import Path

import numpy as np
from llguidance import LLTokenizer
from tokenizers import Tokenizer as Backend

from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.broker.text.grammar import GrammarWriter
from shardctl.broker.text.output_parser import OutputParser
from shardctl.broker.text.thinking_formats import THINK_TAGS
from shardctl.broker.text.tool_call_parser import ToolCallParser
from tests.models import TINY

END = 256


@cache
def _vocabulary(tags):
    backend = Backend.from_file(str(Path(TINY) / "tokenizer.json"))
    backend.add_special_tokens(list(tags))
    return backend, LLTokenizer(backend.to_str(), eos_token=END)


class ScriptedModel:
    """With `has_tokens`, every tag of its formats is a control token. Otherwise they are spelt out."""

    def __init__(self, format, has_tokens=True, thinking_format=THINK_TAGS):
        self._format, self._thinking_format = format, thinking_format
        tags = sorted(format.tags | thinking_format.tags) if has_tokens else ()
        self._backend, self._tokenizer = _vocabulary(tuple(tags))
        self._writer = GrammarWriter(self._tokenizer, self._backend.token_to_id, format, False, thinking_format)

    def bytes_of(self, token):
        return self._backend.id_to_token(token).encode() if token > END else self._tokenizer.decode_bytes([token])

    def write(self, answer_format, choose, thinking="never"):
        """Return the thinking, the text and the calls; or None once `choose` takes a token that is ruled out."""
        answer_format.check()
        grammar, tokens = self._writer.grammar(answer_format, thinking), []
        while True:
            mask = np.frombuffer(grammar.advance(tokens[-1:]), np.uint8)
            allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
            if (token := choose(allowed)) not in allowed:
                return None
            if token == END:
                return self.parse(answer_format.callable_tools, [self.bytes_of(token) for token in tokens], thinking)
            tokens.append(token)

    def say(self, answer_format, text, thinking="never"):
        tokens = iter([*self._backend.encode(text).ids, END])
        return self.write(answer_format, lambda _: next(tokens), thinking)

    def deltas(self, tools, pieces, thinking="never"):
        calls = ToolCallParser(self._format, tools) if tools else None
        parser = OutputParser(Detokenizer(pieces.__getitem__, (), []), thinking, calls, self._thinking_format)
        return [*map(parser.push, range(len(pieces))), parser.flush()]

    def parse(self, tools, pieces, thinking="never"):
        deltas = self.deltas(tools, pieces, thinking)
        parts = [call for delta in deltas for call in delta.calls]
        calls = [(c.name, "".join(p.arguments for p in parts if p.index == c.index)) for c in parts if c.name]
        return "".join(delta.thinking for delta in deltas), "".join(delta.text for delta in deltas), calls
