"""The special tokens that a tokenizer puts round a text, or round a pair of texts."""

from typing import Any, NamedTuple, Self


class SpecialFrame(NamedTuple):
    """For BERT, `[CLS] first [SEP] second [SEP]`."""

    before: list[int]
    between: list[int]
    after: list[int]
    has_types: bool  # the second text has token type 1
    typed_specials: int  # how many of the special tokens have it too

    @classmethod
    def of(cls, encoding: Any) -> Self:
        """From the `tokenizers.Encoding` of any text or pair."""
        ids, texts = encoding.ids, encoding.sequence_ids
        places = [at for at, text in enumerate(texts) if text is not None]
        start, end = places[0], places[-1] + 1
        return cls(
            before=ids[:start],
            between=[ids[at] for at in range(start, end) if texts[at] is None],
            after=ids[end:],
            has_types=encoding.type_ids[end - 1] == 1,
            typed_specials=sum(kind for kind, text in zip(encoding.type_ids, texts, strict=True) if text is None),
        )

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)
