"""How each byte-level tokenizer splits text into words. A GGUF file holds only the name of its row."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """What a name in `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each splits the pieces of the one before, into its matches and what lies between them
    ignore_merges: bool = False  # a word that is a token stays whole, even if no merges lead to it
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, which most later models vary."""
    return rf"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, *, ending: str = "", only: str = "", after_symbols: str = r"\r\n/") -> str:
    """GPT-4o's pattern, in which a capital after a small letter begins a new word."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = f"{_BEFORE_WORD}{upper}*{lower}+{ending}|{_BEFORE_WORD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|{_SPACES}"


_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT_4 = _words(_THREE_DIGITS)
_SEED = rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_GPT_4O = _cased_words(_THREE_DIGITS, ending=f"{_CONTRACTION}?")
_KIMI = r"\p{Han}+|" + _cased_words(
    _THREE_DIGITS, ending=f"{_CONTRACTION}?", only=r"&&[^\p{Han}]", after_symbols=r"\r\n"
)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_ASIAN = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)
# The letters with a case that DeepSeek LLM does not count as such: Armenian, Georgian, mathematical and newer ones.
_UNCOUNTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa\uab30-\uab68"
    "\U00010570-\U000105bc\U00016e40-\U0001dfff"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNCOUNTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _ASIAN,
    r"\p{N}+",
)

_ROWS = {
    ("default",): PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "mpt", "olmo", "gigachat", "a.x-4.0", "mellum", "trillion"): PreTokenizer((_GPT_2,)),
    ("granite-docling", "exaone4"): PreTokenizer((_GPT_2,)),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): PreTokenizer((_DIGIT, _GPT_2)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"): PreTokenizer(
        (_GPT_4,), ignore_merges=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe", "chatglm-bpe"): PreTokenizer((_GPT_4,)),
    ("glm4", "glm5"): PreTokenizer((_GPT_4,), ignore_merges=True),
    ("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2"): PreTokenizer((_words(_DIGIT),)),
    ("seed-coder",): PreTokenizer((_SEED,)),
    ("qwen35",): PreTokenizer((_words(_DIGIT, letters=r"\p{L}\p{M}"),)),
    ("gpt-4o", "llama4", "kanana2"): PreTokenizer((_GPT_4O,)),
    ("tekken", "pixtral"): PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, adds_bos=True),
    ("kimi-k2",): PreTokenizer((_KIMI,)),
    ("deepseek-v3", "joyai-llm"): PreTokenizer(_DEEPSEEK_V3),
    ("deepseek-coder",): PreTokenizer(_DEEPSEEK_CODER),
    ("deepseek-llm",): PreTokenizer(_DEEPSEEK_LLM),
}
PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names}
