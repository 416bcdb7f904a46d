"""A GGUF file's own tokenizer, as the broker opens it. `tests.reference.check_tokenizers` tries published ones."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.pre_tokenizers import ByteLevel

from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.broker.text.tool_call_formats import GLM_4_5
from shardctl.shared.checkpoint.gguf.tokenizer import tokenizer_files
from shardctl.shared.checkpoint.gguf.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from shardctl.shared.checkpoint.gguf.tokenizer.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED
from shardctl.shared.checkpoint.sources import open_container, pin
from shardctl.shared.errors import ModelError
from shardctl.shared.protocol.answer_format import AnswerFormat, Tool
from tests.gguf_files import write_gguf
from tests.reference import check_tokenizers

CHAT = AnswerFormat(is_chat=True)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCTL_HOME", str(tmp_path))


def header(model, types, **keys):
    """`types` has the type of each token. A key with a dot is taken as it is."""
    keys = {"model": model, "tokens": list(types), "token_type": list(types.values())} | keys
    return {key if "." in key else f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def byte_level(more=None, **keys):
    types = dict.fromkeys(sorted(ByteLevel.alphabet()), NORMAL) | {"<bos>": CONTROL, "<eos>": CONTROL} | (more or {})
    return header("gpt2", types, **{"pre": "qwen2", "bos_token_id": 256, "eos_token_id": 257} | keys)


def sentencepiece(scores=None, more=None, model="llama", **keys):
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    scores = dict.fromkeys("▁abc", -99.0) | (scores or {})
    types |= dict.fromkeys(scores, NORMAL) | (more or {})
    return header(model, types, scores=[scores.get(text, 0.0) for text in types], **keys)


def opened(metadata):
    repository = SimpleNamespace(source=SimpleNamespace(location="model"))
    return Tokenizer(SimpleNamespace(repository=repository, tokenizer_files=lambda: tokenizer_files(metadata, "model")))


def spelt(metadata, ids):
    return [metadata["tokenizer.ggml.tokens"][token] for token in ids]


def backend(metadata):
    return Backend.from_file(str(tokenizer_files(metadata, "model").folder / "tokenizer.json"))


def pieces(metadata, text):
    return spelt(metadata, backend(metadata).encode(text).ids)


SAMPLE = "We'LL  goHome 12345 e\u0301!/\n/中文x $y"
WORDS = {
    "gpt-2": "We|'|LL| | goHome| 12345| e|\u0301!/|\n|/|中文x| $|y",
    "smollm": "We|'|LL| | goHome| |1|2|3|4|5| e|\u0301!/|\n|/|中文x| $|y",
    "llama-bpe": "We|'LL| | goHome| |123|45| e|\u0301!/\n|/中文x| $|y",
    "qwen2": "We|'LL| | goHome| |1|2|3|4|5| e|\u0301!/\n|/中文x| $|y",
    "qwen35": "We|'LL| | goHome| |1|2|3|4|5| e\u0301|!/\n|/中文x| $|y",
    "gpt-4o": "We'LL| | go|Home| |123|45| e\u0301|!/\n/|中文x| $|y",
    "tekken": "We|'LL| | go|Home| |1|2|3|4|5| e\u0301|!/\n/|中文x| $|y",
    "kimi-k2": "We'LL| | go|Home| |123|45| e\u0301|!/\n|/|中文|x| $|y",
    "deepseek-v3": "We|'LL| | goHome| |123|45| e\u0301|!/\n|/|中文|x| $|y",
}


@pytest.mark.parametrize("pre", WORDS)
def test_a_pre_tokenizer_splits_text_into_its_own_words(pre):
    words = backend(byte_level(pre=pre)).pre_tokenizer.pre_tokenize_str(SAMPLE)
    assert "|".join(SAMPLE[start:end] for _, (start, end) in words) == WORDS[pre]


def test_no_pre_tokenizer_loses_any_text():
    for pre in {row: name for name, row in PRE_TOKENIZERS.items()}.values():
        tokenizer = backend(byte_level(pre=pre))
        assert tokenizer.decode(tokenizer.encode(SAMPLE).ids) == SAMPLE


def test_llama_3_takes_a_word_whole_that_no_merges_lead_to():
    keys = {"more": {"ab": NORMAL, "abc": NORMAL}, "merges": ["x y", "a b"], "add_bos_token": False}
    assert pieces(byte_level(pre="llama-bpe", **keys), "abc") == ["abc"]
    assert pieces(byte_level(pre="dbrx", **keys), "abc") == ["ab", "c"]


def test_text_is_composed_only_if_the_file_says_so():
    assert len(pieces(byte_level(), "e\u0301")) == 3
    assert len(pieces(byte_level(**{"tokenizer.ggml.normalizer.nfc": True}), "e\u0301")) == 2


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        (byte_level(), "a"),
        (byte_level(add_bos_token=True, add_eos_token=True), "<bos> a <eos>"),
        (byte_level(pre="llama-bpe"), "<bos> a"),
        (byte_level(pre="llama-bpe", bos_token_id=2**32 - 1), "a"),
        (sentencepiece(), "<s> ▁ a"),
        (sentencepiece(add_bos_token=False, add_space_prefix=False), "a"),
        (sentencepiece(model="gemma4", bos_token_id=1, add_bos_token=False), "<s> a"),
    ],
)
def test_what_is_put_around_a_text(metadata, expected):
    assert pieces(metadata, "a") == expected.split()


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({"scores": {"ab": -2.0, "bc": -1.0}}, "abc", "▁ a bc"),
        ({"scores": {"ab": -1.0, "bc": -2.0}}, "abc", "▁ ab c"),
        ({"scores": {"▁a": -1.0}}, " a", "▁ ▁a"),
        ({"scores": {"▁a": -1.0, "▁▁": -1e9, "▁▁▁": -1e9}}, "    a", "▁▁▁ ▁ ▁a"),
        ({}, "é", "▁ <0xC3> <0xA9>"),
        ({}, "a</s>b", "▁ a </s> ▁ b"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "a</s>b", "▁ a </s> b"),
        ({"more": {"  ": USER_DEFINED}, "add_space_prefix": False}, "a   b", "a __ ▁ b"),  # Gemma 3
        ({"more": {"<|user|>": CONTROL}, "general.architecture": "phi3"}, "<|user|>\na", "<|user|> ▁ a"),
        ({"scores": {"ab": -1.0, "bc": -2.0}, "model": "gemma4", "merges": ["b c", "a b"]}, "abc b", "a bc ▁ b"),
    ],
)
def test_sentencepiece(keys, text, expected):
    assert pieces(sentencepiece(add_bos_token=False, **keys), text) == [p.replace("_", " ") for p in expected.split()]


@pytest.mark.parametrize(
    "metadata",
    [
        byte_level({"<b>": USER_DEFINED, "[PAD259]": USER_DEFINED, "  ": USER_DEFINED, "[PAD261]": UNUSED}),
        sentencepiece({"▁a": -1.0}),
        sentencepiece(more={"<b>": USER_DEFINED, "  ": USER_DEFINED}, add_space_prefix=False),
    ],
    ids=["bytes", "llama", "gemma"],
)
def test_any_text_comes_back_from_the_detokenizer_and_passes_a_grammar(metadata):
    tokenizer, text = opened(metadata), " a   <b>é🦙\n"
    assert check_tokenizers.detokenized(tokenizer, tokenizer.encode(text)) == text
    assert check_tokenizers.passes_grammar(tokenizer, text)


def test_only_ordinary_and_user_defined_tokens_are_text():
    more = {"<a>": CONTROL, "<b>": USER_DEFINED, "[PAD260]": USER_DEFINED, "<|c|>": NORMAL, "": NORMAL, "d?": UNUSED}
    tokenizer = opened(byte_level(more))
    assert [tokenizer.bytes_of(token) for token in range(258, 264)] == [b"", b"<b>", b"", b"", b"", b""]


@pytest.mark.parametrize(
    ("more", "keys", "expected"),
    [
        ({"<|user|>": CONTROL, "<o>": NORMAL, "<|x|>": CONTROL}, {"eot_token_id": 258, "eom_token_id": 259}, [0, 1]),
        ({"<|im_end|>": NORMAL, "<|endoftext|>": CONTROL, "<|im_start|>": CONTROL}, {}, [0, 1]),
        ({"</s>": USER_DEFINED, "<turn|>": CONTROL, "<|tool_response>": USER_DEFINED}, {}, [1, 2]),
        ({"<|end|>": CONTROL}, {}, [0]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, {"eot_token_id": 258}, [1, 2]),
    ],
    ids=["by id", "by text", "gemma", "phi", "harmony"],
)
def test_the_tokens_that_end_an_answer(more, keys, expected):
    assert tokenizer_files(byte_level(more, **keys), "model").end_tokens == {257, *(258 + at for at in expected)}


def test_fill_in_tokens_are_found_though_the_file_calls_them_ordinary():
    more = dict.fromkeys(("<fim_prefix>", "<fim_suffix>", "<fim_middle>"), NORMAL)
    tokenizer = opened(byte_level(more, fim_pre_token_id=258, fim_suf_token_id=259, fim_mid_token_id=260))
    assert tokenizer.encode(tokenizer.fill_in_format.prompt("", "")) == [258, 259, 260]


def test_a_chat_with_tools_takes_the_template_named_for_them():
    templates = {
        "tokenizer.chat_template": "{{ messages[0].content }}",
        "tokenizer.chat_template.tool_use": "T{# tools tool_calls <tool_call>{function-name}\n<arg_key> #}",
        "tokenizer.chat_templates": ["tool_use"],
    }
    metadata, chat = byte_level(**templates), [{"role": "user", "content": "<eos>"}]
    tokenizer = opened(metadata)
    assert tokenizer.call_format is GLM_4_5
    assert spelt(metadata, tokenizer.encode_chat(chat, CHAT)) == list("<eos>")
    assert spelt(metadata, tokenizer.encode_chat(chat, AnswerFormat(is_chat=True, tools=(Tool("f"),)))) == ["T"]


@pytest.mark.parametrize("template", ["a", "{{ bos_token }}a", "<bos>a"])
def test_a_chat_begins_with_one_bos_token(template):
    metadata = byte_level(add_bos_token=True, **{"tokenizer.chat_template": template})
    assert spelt(metadata, opened(metadata).encode_chat([{"role": "user", "content": ""}], CHAT)) == ["<bos>", "a"]


def test_sampling_defaults_get_the_names_and_digits_that_their_makers_wrote():
    stated = {"temp": 0.6000000238418579, "top_k": 20, "top_p": 0.949999988079071, "penalty_repeat": 1.0, "mirostat": 2}
    files = tokenizer_files(byte_level(**{f"general.sampling.{key}": value for key, value in stated.items()}), "model")
    assert files.generation_config == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.0}


def test_files_are_shared_by_equal_tokenizers_and_written_again_if_one_is_missing():
    folder = tokenizer_files(byte_level(), "model").folder
    written = (folder / "tokenizer.json").stat().st_ino
    (folder / "tokenizer_config.json").unlink()
    assert tokenizer_files(byte_level(**{"general.file_type": 15}), "another").folder == folder
    assert (folder / "tokenizer.json").stat().st_ino == written
    assert json.loads((folder / "tokenizer_config.json").read_text())["eos_token"] == "<eos>"
    assert tokenizer_files(byte_level(**{"tokenizer.chat_template": "a"}), "model").folder != folder


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        ({}, "holds no tokenizer"),
        (header("t5", {"a": NORMAL}), "the tokenizer 't5', which is not supported"),
        (byte_level(pre="novel"), "the pre-tokenizer 'novel', which is not supported. Supported: .*qwen2"),
        (byte_level(pre=""), "names no pre-tokenizer"),
        (byte_level(tokens=[]), "has no tokens"),
        (byte_level(tokens=7), "corrupt: .*tokens"),
        (byte_level(token_type=[1]), "258 tokens and 1 types"),
        (byte_level({"a" * 5000: NORMAL}), "a token has over"),
        (byte_level({f"a{number}": NORMAL for number in range(5000)}), "no merges"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused_by_name(metadata, problem):
    with pytest.raises(ModelError, match=problem):
        tokenizer_files(metadata, "model")


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ModelError, match=r"Cannot write a tokenizer to .*SHARDCTL_HOME"):
        tokenizer_files(byte_level(), "model")


def test_the_check_of_vectors_fails_for_other_ids(tmp_path, capsys):
    file = write_gguf(tmp_path / "vectors" / "tiny.gguf")
    a, b = Tokenizer(open_container(pin(str(file)))).encode("ab")
    Path(f"{file}.inp").write_text(f"ab{check_tokenizers.SEPARATOR}b")
    for second, status, verdict in ((b, 0, "2 of 2"), (a, 1, "1 of 2")):
        Path(f"{file}.out").write_text(f"{a} {b}\n{second}\n")
        assert check_tokenizers.main([str(file.parent)]) == status
        assert capsys.readouterr().out.startswith(verdict)
