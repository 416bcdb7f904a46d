"""Fill-in-the-middle: how code models are asked for the text between a prefix and a suffix."""

from collections.abc import Mapping
from dataclasses import dataclass

# The tokens before the prefix, before the suffix and before the answer.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
# A middle ends as a file does, with tokens that a chat model's config may not name.
_ENDS_OF_FILE = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|repo_name|>",
    "<|file_separator|>",
    "<fim_pad>",
    "<file_sep>",
)


@dataclass(frozen=True)
class FillInFormat:
    """One tokenizer's way to ask for a middle."""

    markers: tuple[str, str, str]
    end_tokens: frozenset[int]  # beside those that end any answer

    def prompt(self, prefix: str, suffix: str) -> str:
        before_prefix, before_suffix, before_answer = self.markers
        return f"{before_prefix}{prefix}{before_suffix}{suffix}{before_answer}"


def fill_in_format(added_tokens: Mapping[str, int]) -> FillInFormat | None:
    """Find the format by a tokenizer's added tokens, if it has one."""
    for markers in _MARKERS:
        if all(marker in added_tokens for marker in markers):
            ends = (added_tokens[spelling] for spelling in (*markers, *_ENDS_OF_FILE) if spelling in added_tokens)
            return FillInFormat(markers, frozenset(ends))
    return None
