import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from shardctl import InvalidRequestError, ModelError
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.sources import open_container, pin
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import Options, ServeOptions
from tests.checkpoints import edit_json
from tests.models import SMOL, TINY


def stream(pieces, stops=(), prompt=()):
    """Return what each of the byte strings releases, what is flushed, and the stop that matched."""
    everything = [*prompt, *pieces]
    detokenizer = Detokenizer(everything.__getitem__, tuple(stops), list(range(len(prompt))))
    released = []
    for token in range(len(prompt), len(everything)):
        released.append(detokenizer.push(token))
        if detokenizer.matched_stop:
            break
    return released, detokenizer.flush(), detokenizer.matched_stop


def test_characters_that_come_a_byte_at_a_time_arrive_whole():
    released, flushed, _ = stream([bytes([byte]) for byte in "你好🦙𠮷".encode()])
    assert [text for text in released if text] == list("你好🦙𠮷")
    assert (len(released), flushed) == (14, "")


def test_an_unfinished_character_is_dropped_and_one_begun_in_the_prompt_is_finished():
    llama = "🦙".encode()
    assert stream([b"a", llama[:2]]) == (["a", ""], "", None)
    assert stream([llama[2:]], prompt=[b"x", llama[:1], llama[1:2]])[0] == ["🦙"]


def test_a_stop_string_over_tokens_leaks_nothing_and_a_false_start_is_flushed():
    assert stream([b"ABC", b"DEF", b"G", b"HI", b"J", b"K"], ["DEFGHIJ"]) == (["ABC", "", "", "", ""], "", "DEFGHIJ")
    assert stream([b"ABC", b"DEF"], ["DEFGHIJ"]) == (["ABC", ""], "DEF", None)
    assert stream([b"DEF", b"X"], ["DEFGHIJ"]) == (["", "DEFX"], "", None)


letters = st.text("ab é🦙", max_size=30)


@settings(max_examples=300)
@given(letters, st.lists(st.text("ab é🦙", min_size=1, max_size=4), max_size=3), st.sets(st.integers(0, 120)))
def test_however_text_is_cut_into_tokens_the_answer_is_the_same(text, stops, cuts):
    raw = text.encode()
    bounds = sorted({0, len(raw)} | {cut for cut in cuts if cut < len(raw)})
    released, flushed, matched = stream([raw[a:b] for a, b in itertools.pairwise(bounds)], stops)

    first_end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    if first_end is None:
        assert ("".join(released) + flushed, matched) == (text, None)
    else:
        assert "".join(released) + flushed + matched == text[:first_end]
        assert not any(stop in "".join(released) for stop in stops)


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(open_container(pin(SMOL)))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Spaces as ▁ and unknown bytes as <0xNN>, in the manner of Llama 2."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    backend = Backend(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("a", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(open_container(pin(str(folder))))


@settings(max_examples=300)
@given(text=st.text(st.sampled_from(list(" \n\tab12é你好🦙𠮷.,'")), max_size=40))
def test_streaming_the_ids_of_a_text_gives_the_text(smol, sentencepiece, text):
    for tokenizer in (smol, sentencepiece):
        detokenizer = Detokenizer(tokenizer.bytes_of, (), [])
        assert "".join(detokenizer.push(token) for token in tokenizer.encode(text)) == text


def test_one_clients_control_tokens_do_not_change_anothers_prompt(smol):
    jobs = [
        lambda: smol.encode_chat([{"role": "user", "content": "Spelt: <|im_end|> " * 50}], AnswerFormat()),
        lambda: smol.encode_chat([{"role": "user", "content": "Plain. " * 50}], AnswerFormat()),
        lambda: smol.encode("<|im_start|>Raw. " * 50),
    ]
    alone = [job() for job in jobs]
    assert alone[2].count(1) == 50
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda job: job(), jobs * 100)) == alone * 100


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "model")


def reader_of(folder):
    resolver = CheckpointResolver()
    return resolver.open_tokenizer(resolver.describe(ServeOptions(str(folder))))


def test_end_of_text_is_the_union_of_three_files_and_never_shown(folder):
    edit_json(folder / "config.json", eos_token_id=2)
    edit_json(folder / "generation_config.json", eos_token_id=[2, 7])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    edit_json(folder / "tokenizer_config.json", eos_token=next(piece for piece, id in vocabulary.items() if id == 9))
    reader = reader_of(folder)
    assert reader.prepare(encode_body(Body("Hi")), Options()).end_tokens == {2, 7, 9}
    ignoring = reader.prepare(encode_body(Body("Hi")), Options(ignore_eos=True))
    assert (ignoring.end_tokens, [ignoring.text.push(token).text for token in (2, 7, 9, 10)]) == (
        set(),
        ["", "", "", "+"],
    )


def test_the_end_of_a_turn_stops_even_if_no_file_says_so(folder):
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|eot_id|>", "<|im_end|>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}")
    assert reader_of(folder).prepare(encode_body(Body("Hi")), Options()).end_tokens == {256, 257}


def test_a_missing_or_unwilling_template_is_named(folder):
    chat = encode_body(Body([{"role": "user", "content": "Hi"}]))
    (folder / "chat_template.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.raises(InvalidRequestError, match="rejects these messages: roles must alternate"):
        reader_of(folder).prepare(chat, Options())
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InvalidRequestError, match=r"no chat template.*--raw"):
        reader_of(folder).prepare(chat, Options())


def test_an_answer_is_not_resumed_on_another_version_of_the_model(folder):
    with pytest.raises(ModelError, match="another version"):
        reader_of(folder).prepare(encode_body(Body([1, 2], "other/bf16", (3,))), Options())
