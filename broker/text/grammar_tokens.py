"""A tokenizer as llguidance sees it."""

from collections.abc import Collection, Sequence

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper

# Goes before a text, to take the space that some tokenizers put at its start. It merges with nothing.
_ANCHOR = "\x02"


class GrammarTokens:
    """The bytes of each token, and a way to tokenize the text that a grammar forces, under llguidance's names.

    llguidance can read tokenizer.json by itself. But it holds the GIL meanwhile, and with 262,144 tokens that is long
    enough for the broker to be given up as lost. It also takes text such as Gemma's `<table>` for a control token.
    """

    bos_token_id = None
    eos_token_id = None  # llguidance would forget its spelling. It appends a token instead, which no mask allows.

    def __init__(self, backend: tokenizers.Tokenizer, tokens: Sequence[bytes], controls: Collection[int]) -> None:
        self.tokens = tokens
        self.special_token_ids = sorted(controls)
        self._backend = backend
        adds_space = b"".join(tokens[token] for token in self._encode("a")) == b" a"
        self._anchor = _ANCHOR if adds_space else ""
        self._anchor_length = len(self._encode(self._anchor))

    def __call__(self, text: str) -> list[int]:
        return self._encode(self._anchor + text)[self._anchor_length :]

    def tokenizer(self, end_tokens: Collection[int]) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(self), eos_token=sorted(end_tokens))

    def _encode(self, text: str) -> list[int]:
        # This keeps the GIL, so it needs no lock against threads that change the backend's settings.
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids
