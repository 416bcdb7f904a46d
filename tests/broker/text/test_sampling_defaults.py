import shutil

import pytest
from msgspec.structs import replace

from shardctl.broker.text import sampling_defaults
from shardctl.broker.text.sampling_defaults import SamplingDefaults
from shardctl.client.gateway.dialects.fields import sampling_keywords
from shardctl.client.keywords import parse_options
from shardctl.shared.errors import ModelError
from shardctl.shared.protocol.codec import decode_for_broker, encode, encode_body
from shardctl.shared.protocol.messages import Body, Submit
from shardctl.shared.protocol.options import Options
from shardctl.shared.protocol.steps import Sampling
from tests.broker.text.test_text import reader_of
from tests.checkpoints import edit_json
from tests.models import TINY

RECOMMENDED = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}


def sampling(config, **keywords):
    """What the broker makes of these keywords, once they have crossed the wire."""
    options = decode_for_broker(encode(Submit("id", parse_options(keywords | {"seed": 0})))).options
    return SamplingDefaults("model", config).sampling_for(options)


def test_the_checkpoint_fills_in_what_a_request_leaves_out():
    assert sampling({}) == sampling(dict.fromkeys(RECOMMENDED)) == Sampling(temperature=0.7)
    assert sampling({"top_k": 20.0}) == Sampling(temperature=0.7, top_k=20)
    assert sampling(RECOMMENDED) == Sampling(**RECOMMENDED)
    assert sampling(RECOMMENDED, top_k=5) == replace(Sampling(**RECOMMENDED), top_k=5)


def test_a_request_can_turn_each_recommendation_off():
    off = {"temperature": 0.7, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert sampling(RECOMMENDED, **off) == Sampling(temperature=0.7)
    assert sampling(RECOMMENDED, **sampling_keywords(None, None, top_k=-1)).top_k == 0


def test_do_sample_false_is_greedy_unless_a_request_has_a_temperature():
    config = RECOMMENDED | {"do_sample": False}
    assert (sampling(config).temperature, sampling(config, temperature=0.7).temperature) == (0, 0.7)


@pytest.mark.parametrize("value", ["hot", -1, True, [1], {}, float("nan"), float("inf"), 10**400])
def test_a_bad_value_is_named_and_passed_over(monkeypatch, value):
    named = []
    monkeypatch.setattr(sampling_defaults.log, "warning", lambda _, name, *rest: named.append(name))
    assert sampling(dict.fromkeys(RECOMMENDED, value) | {"do_sample": value}) == Sampling(temperature=0.7)
    assert named == list(RECOMMENDED)
    assert sampling({"temperature": value, "top_k": 3}).top_k == 3


def test_an_answer_is_resumed_with_its_own_settings_or_not_at_all(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    edit_json(folder / "generation_config.json", **RECOMMENDED)
    first = reader_of(folder).prepare(encode_body(Body("Hi")), Options(seed=0))
    resumed = encode_body(Body(first.prompt, first.model.version, (3,)))
    assert reader_of(folder).prepare(resumed, Options(seed=0)).sampling == first.sampling == Sampling(**RECOMMENDED)
    edit_json(folder / "generation_config.json", temperature=1.25)
    with pytest.raises(ModelError, match="another version"):
        reader_of(folder).prepare(resumed, Options(seed=0))
