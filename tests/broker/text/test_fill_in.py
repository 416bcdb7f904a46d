import shutil

import pytest
from tokenizers import Tokenizer as Backend

from shardctl.client.keywords import parse_answer_format
from shardctl.shared.errors import ContextLengthError
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import Options
from tests.broker.text.test_text import reader_of
from tests.checkpoints import edit_json
from tests.models import TINY


@pytest.mark.parametrize(
    "tokens",
    [
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"],
        ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"],
    ],
)
def test_a_suffix_is_put_between_the_models_own_tokens(tmp_path, tokens):
    folder = shutil.copytree(TINY, tmp_path / "model")
    backend = Backend.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(tokens)
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", vocab_size=backend.get_vocab_size())
    before_prefix, before_suffix, before_answer, end_of_file = map(backend.token_to_id, tokens)
    reader = reader_of(folder)
    assert (reader.can_fill_in, reader_of(TINY).can_fill_in) == (True, False)

    def prepare(prompt, suffix=None):
        form = parse_answer_format(prompt, {"suffix": suffix}, continues=False)
        return reader.prepare(encode_body(Body(prompt, form=form)), Options())

    filled, prefix, suffix = prepare("a = ", "\nb"), prepare("a = "), prepare("\nb")
    assert filled.prompt == [before_prefix, *prefix.prompt, before_suffix, *suffix.prompt, before_answer]
    assert end_of_file in filled.end_tokens - prefix.end_tokens

    form = parse_answer_format("a = ", {"suffix": "\nb"}, continues=False)
    resumed = reader.prepare(encode_body(Body(filled.prompt, filled.model.version, (3,), form)), Options())
    assert (resumed.prompt, resumed.end_tokens) == (filled.prompt, filled.end_tokens)
    with pytest.raises(ContextLengthError):
        prepare("a = ", "word " * 10_000)
