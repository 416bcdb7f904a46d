"""Answers with vocabularies in the manner of SentencePiece: a space before the first word, and added tokens of text."""

import shutil

import pytest
from tokenizers import AddedToken, decoders, models, normalizers
from tokenizers import Tokenizer as Backend

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.client.keywords import parse_answer_format
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import Options, ServeOptions
from tests.checkpoints import edit_json
from tests.models import TINY

PIECES = [*(f"<0x{byte:02X}>" for byte in range(256)), "<eos>", "▁", "▁Paris", '▁{"', '{"', "<table>"]
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "additionalProperties": {"type": "string"}}


class SentencePieceModel:
    def __init__(self, folder, adds_first_space, is_unigram=False):
        shutil.copytree(TINY, folder)
        self.backend = Backend(models.BPE({piece: id for id, piece in enumerate(PIECES)}, [], byte_fallback=True))
        if is_unigram:
            self.backend = Backend(models.Unigram([(piece, -1.0) for piece in PIECES], 256, byte_fallback=True))
        self.backend.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        self.backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(adds_first_space), 0)])
        self.backend.add_tokens([AddedToken(tag, special=False) for tag in ("<table>", "<div>", "<turn>")])
        self.backend.add_special_tokens(["<eos>", "<image>"])
        self.backend.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<turn>{% endfor %}")
        edit_json(folder / "config.json", max_position_embeddings=4096, vocab_size=self.backend.get_vocab_size())
        resolver = CheckpointResolver()
        self.model = resolver.describe(ServeOptions(str(folder)))
        self.reader = resolver.open_tokenizer(self.model)

    def ids(self, pieces):
        return [id for piece in pieces for id in self._ids_of(piece)]

    def _ids_of(self, piece):
        id = self.backend.token_to_id(piece)
        return self.backend.encode(piece).ids if id is None else [id]

    def answer(self, pieces, prompt=HI, received=None, continues=False, **keywords):
        """Return the text of these pieces, or None if one of them is ruled out."""
        form = parse_answer_format(prompt, keywords, continues)
        prepared = self.reader.prepare(encode_body(Body(prompt, form=form)), Options())
        if received is not None:
            resumed = Body(prepared.prompt, self.model.version, tuple(self.ids(received)), form)
            prepared = self.reader.prepare(encode_body(resumed), Options())
        mask, text = prepared.mask, ""
        for token in self.ids(pieces):
            if prepared.guide:
                if not mask[token // 8] >> token % 8 & 1:
                    return None
                mask = prepared.guide.advance([token])
            text += prepared.text.push(token).text
        return text


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    return SentencePieceModel(tmp_path_factory.mktemp("spaced") / "model", adds_first_space=True)


@pytest.fixture(scope="module")
def unspaced(tmp_path_factory):
    return SentencePieceModel(tmp_path_factory.mktemp("unspaced") / "model", adds_first_space=False)


@pytest.fixture(scope="module")
def unigram(tmp_path_factory):
    return SentencePieceModel(tmp_path_factory.mktemp("unigram") / "model", adds_first_space=False, is_unigram=True)


def test_only_the_space_before_the_first_word_of_a_chats_answer_is_dropped(spaced, unspaced):
    assert spaced.answer(["▁Paris", "▁Paris"]) == "Paris Paris"
    assert spaced.answer(["<image>", "▁", "▁Paris"]) == " Paris"
    assert spaced.answer(["▁Paris"], prompt="It is") == " Paris"
    assert spaced.answer(["▁Paris"], [*HI, {"role": "assistant", "content": "It is"}], continues=True) == " Paris"
    assert unspaced.answer(["▁Paris"]) == " Paris"


def test_a_resumed_answer_drops_that_space_and_no_other(spaced):
    assert spaced.answer(["▁Paris"], received=[]) == "Paris"
    assert spaced.answer(["▁Paris"], received=["▁Paris"]) == " Paris"


def test_one_space_may_come_before_json_or_a_forced_call(spaced, unspaced):
    assert spaced.answer(['▁{"', 'a": "b"}'], json_schema=SCHEMA) == '{"a": "b"}'
    assert spaced.answer(['{"', 'a": "b"}'], json_schema=SCHEMA) == '{"a": "b"}'
    assert spaced.answer(["▁", '▁{"'], json_schema=SCHEMA) is None
    assert unspaced.answer(['▁{"'], json_schema=SCHEMA) is None
    assert spaced.answer(["▁", "<tool_call>\n"], tools=[{"name": "f"}], tool_choice="required") == ""
    assert spaced.answer(["▁Paris", "▁Paris"], tools=[{"name": "f"}]) == "Paris Paris"


@pytest.mark.parametrize(
    ("tag", "is_text"), [("<table>", True), ("<div>", True), ("<turn>", False), ("<image>", False)]
)
@pytest.mark.parametrize("kind", ["unspaced", "unigram"])
def test_added_tokens_are_text_unless_they_are_special_or_the_template_uses_them(request, kind, tag, is_text):
    model = request.getfixturevalue(kind)
    assert model.answer(["A", tag], tools=[{"name": "f"}]) == (f"A{tag}" if is_text else None)
    assert model.answer(['{"', 'a": "', tag], json_schema=SCHEMA) == (f'{{"a": "{tag}' if is_text else None)
