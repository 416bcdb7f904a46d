"""The ids of texts to embed and to rerank, against sentence-transformers' and the tokenizer's own truncation."""

import itertools
import json
import shutil

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer as Backend

from shardctl import ContextLengthError, InvalidRequestError
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.sources import open_container, pin
from shardctl.shared.protocol.options import Options
from tests.broker.pictures.reading import open_reader, prepare
from tests.checkpoints import edit_json
from tests.models import REFERENCE, TINY

FOLDER = REFERENCE / "embeddings"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROBERTA = str(FOLDER / "xlm-roberta")
RERANKER = str(FOLDER / "xlm-roberta-reranker")
EMBED = Options(embed=True)
TRUNCATE = Options(embed=True, truncate=True)
CLS, SEP, WORD = 101, 102, 2773


def ids_of(name, prompt, options=EMBED, **fields):
    return prepare(open_reader(name), prompt, options=options, **fields).prompt


@pytest.mark.parametrize("name", [MINI, MARCO, ROBERTA, RERANKER, str(FOLDER / "qwen3-embedding")])
def test_texts_have_the_ids_of_sentence_transformers(name):
    lines = (FOLDER / f"{name.rpartition('/')[2]}.jsonl").read_text("utf-8").splitlines()
    for case in map(json.loads, lines):
        assert ids_of(name, case["text"], TRUNCATE, query=case.get("query")) == case["ids"]


@pytest.mark.parametrize("name", [MARCO, RERANKER])
@pytest.mark.parametrize("context", [12, 13])
def test_a_pair_is_cut_and_typed_as_its_tokenizer_does_it(name, context):
    backend = Backend.from_file(str(open_container(pin(name)).tokenizer_files().folder / "tokenizer.json"))
    backend.no_padding()
    backend.enable_truncation(context)
    reader = open_reader(name)
    reader = reader.for_model(replace(prepare(reader, "", options=EMBED, query="").model, context=context))
    for query_length, document_length in itertools.product(range(12), repeat=2):
        query, document = "?!,;:.?!,;:."[:query_length], "()[]{}()[]{}"[:document_length]
        prepared = prepare(reader, document, options=TRUNCATE, query=query)
        expected = backend.encode(query, document)
        assert (prepared.prompt, prepared.query_length) == (expected.ids, expected.type_ids.count(0))


def test_a_text_may_be_empty_or_fill_the_context_and_no_more():
    assert ids_of(MINI, "") == [CLS, SEP]
    full = [CLS, *[WORD] * 254, SEP]
    longer = [CLS, *[WORD] * 255, SEP]
    assert ids_of(MINI, "word " * 254) == ids_of(MINI, full) == full
    for prompt in ("word " * 255, longer):
        with pytest.raises(ContextLengthError, match="has 257 tokens, and the model reads 256"):
            ids_of(MINI, prompt)
        assert ids_of(MINI, prompt, TRUNCATE) == full
    assert ids_of(MINI, [WORD] * 300, TRUNCATE) == [WORD] * 256


def test_little_of_a_huge_text_is_tokenized(monkeypatch):
    lengths = []
    encode = Tokenizer.encode

    def counted(tokenizer, text, **options):
        lengths.append(len(text))
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counted)
    assert ids_of(MINI, "word " * 1_000_000, TRUNCATE) == [CLS, *[WORD] * 254, SEP]
    assert ids_of(MINI, " " * 10_000 + "word") == ids_of(MINI, "word" + " " * 5_000_000, TRUNCATE) == [CLS, WORD, SEP]
    with pytest.raises(ContextLengthError, match="tokens or more"):
        ids_of(MINI, "word " * 1_000_000)
    with pytest.raises(ContextLengthError, match="5,000,000 characters"):
        ids_of(MINI, " " * 5_000_000)
    assert sum(lengths) < 150_000


def test_a_checkpoint_may_ask_for_lower_case_and_for_the_end_of_a_long_text(tmp_path):
    folder = shutil.copytree(ROBERTA, tmp_path / "model")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    edit_json(folder / "tokenizer_config.json", truncation_side="left")
    assert ids_of(folder, "A Cat") == ids_of(ROBERTA, "a cat") != ids_of(ROBERTA, "A Cat")
    assert ids_of(folder, "x" * 5000 + "y" * 148, TRUNCATE) == ids_of(ROBERTA, "y" * 148)


def test_a_model_that_embeds_also_tokenizes():
    assert ids_of(MINI, "word " * 300, Options(max_tokens=0)) == [CLS, *[WORD] * 300, SEP]


@pytest.mark.parametrize(
    ("name", "prompt", "options", "fields", "cause"),
    [
        (ROBERTA, [{"role": "user", "content": "Hi"}], Options(), {}, "embeds texts, and cannot chat"),
        (ROBERTA, "Hi", Options(max_tokens=0, echo=True), {}, "embeds texts, and cannot chat"),
        (RERANKER, "Hi", Options(), {}, "is a reranker, and cannot chat"),
        (TINY, "Hi", EMBED, {}, "generates text, and can neither embed nor rerank"),
        (TINY, "Hi", Options(), {"query": "Who?"}, "A query is for a reranker"),
        (ROBERTA, "Hi", EMBED, {"query": "Who?"}, "embeds texts, and cannot rerank"),
        (RERANKER, "Hi", EMBED, {}, "is a reranker: it scores documents"),
        (RERANKER, [5, 6], EMBED, {"query": "Who?"}, "must be a string"),
        (ROBERTA, [{"role": "user", "content": "Hi"}], EMBED, {}, "must be a string or a list of token ids"),
        (ROBERTA, [], EMBED, {}, "is empty"),
        (ROBERTA, [5, 9999], EMBED, {}, "token id 9999"),
        (ROBERTA, "Hi", EMBED, {"pictures": [b"a"]}, "Only text"),
    ],
)
def test_a_request_that_does_not_suit_the_model_is_refused_with_its_cause(name, prompt, options, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        ids_of(name, prompt, options, **fields)
