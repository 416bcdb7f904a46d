"""English text that every machine already has: the paragraphs of Python's language reference."""

from pydoc_data.topics import topics

_SHORTEST_PARAGRAPH = 200


def paragraphs() -> list[str]:
    """Without code, grammar, tables and headings, and without the passages that several topics share."""
    blocks = [block for _, text in sorted(topics.items()) for block in text.split("\n\n")]
    prose = [block for block in blocks if all(line[:1].isalpha() or line[:1] in '"(' for line in block.splitlines())]
    return list(dict.fromkeys(" ".join(block.split()) for block in prose if len(block) >= _SHORTEST_PARAGRAPH))
