import contextlib
import typing

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect
from msgspec.structs import replace

from shardctl import InvalidRequestError, ProtocolError
from shardctl.shared.errors import Failure
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.spec import Source
from shardctl.shared.protocol import codec
from shardctl.shared.protocol import messages as m
from tests.models import llama_shaped

DECODERS = {
    m.PartnerReport: codec.decode_for_partner,
    **dict.fromkeys(typing.get_args(m.ToWorker), codec.decode_for_worker),
    **dict.fromkeys(typing.get_args(m.ToClient), codec.decode_for_client),
    **dict.fromkeys(typing.get_args(m.FromClient | m.FromWorker), codec.decode_for_broker),
}


def values_of(kind):
    """Any value that a message's own type allows."""
    match kind:
        case inspect.StructType(cls=cls) if cls is Architecture:
            return st.just(llama_shaped(2, 64, 4, 2, 16, 96, 288, 256))
        case inspect.StructType(cls=cls) if cls is Source:  # it may hold another
            alone = st.builds(Source, st.text(max_size=8), st.text(max_size=8), st.booleans())
            return st.builds(replace, alone, mmproj=st.just(msgspec.UNSET) | alone)
        case inspect.StructType():
            return st.builds(kind.cls, **{field.name: values_of(field.type) for field in kind.fields})
        case inspect.UnionType():
            return st.one_of(*map(values_of, kind.types))
        case inspect.VarTupleType():
            return st.lists(values_of(kind.item_type), max_size=2).map(tuple)
        case inspect.FrozenSetType():
            return st.frozensets(values_of(kind.item_type), max_size=2)
        case inspect.ListType():
            return st.lists(values_of(kind.item_type), max_size=2)
        case inspect.TupleType():
            return st.tuples(*map(values_of, kind.item_types))
        case inspect.DictType():
            return st.dictionaries(values_of(kind.key_type), values_of(kind.value_type), max_size=2)
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.IntType():
            return st.integers(-(2**63) if kind.ge is None else kind.ge, 2**63 - 1 if kind.le is None else kind.le)
        case inspect.FloatType():
            return st.floats(
                kind.ge if kind.gt is None else kind.gt, kind.le, allow_nan=False, exclude_min=kind.gt is not None
            )
        case inspect.StrType():
            return st.text(min_size=kind.min_length or 0, max_size=12)
        case inspect.BytesType():
            return st.binary(min_size=kind.min_length or 0, max_size=kind.max_length or 12)
        case inspect.BoolType():
            return st.booleans()
        case inspect.NoneType():
            return st.none()
    raise AssertionError(kind)


def test_every_message_has_a_direction():
    assert set(DECODERS) == set(m.Message.__subclasses__())


@pytest.mark.parametrize("kind", DECODERS, ids=lambda kind: kind.__name__)
@settings(max_examples=25)
@given(data=st.data())
def test_a_message_survives_the_wire_and_damage_is_only_ever_a_protocol_error(kind, data):
    message, decode = data.draw(values_of(inspect.type_info(kind))), DECODERS[kind]
    header = codec.encode(message)
    assert decode(header) == message

    fields = msgspec.msgpack.decode(header)
    fields["message"]["from_the_future"] = fields["also"] = [1]
    assert decode(msgspec.msgpack.encode(fields)) == message

    at = data.draw(st.integers(0, len(header) - 1))
    with pytest.raises(ProtocolError):
        decode(header[:at])
    for byte in (0x00, 0x80, 0xC1, 0xC6, 0xDD, 0xDF, 0xD7, 0xFF):
        with contextlib.suppress(ProtocolError):
            assert isinstance(decode(header[:at] + bytes([byte]) + header[at + 1 :]), m.Message)


@settings(max_examples=500)
@given(st.binary(max_size=60))
def test_noise_is_refused(noise):
    with pytest.raises(ProtocolError):
        codec.decode_for_broker(noise)
    with pytest.raises(InvalidRequestError):
        codec.decode_body(noise)


def test_a_message_in_the_wrong_direction_or_version_is_refused():
    with pytest.raises(ProtocolError):
        codec.decode_for_broker(codec.encode(m.Welcome()))
    with pytest.raises(codec.VersionError, match="protocol 2 and this side 1"):
        codec.decode_for_broker(msgspec.msgpack.encode({"version": 2, "message": {"type": "cancel", "id": "a"}}))


@pytest.mark.parametrize("message", [{"type": "ping"}, {"type": "heartbeat", "capabilities": {"families": ["llama"]}}])
@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_older_worker_is_told_to_upgrade_in_words_that_it_can_read(version, message):
    with pytest.raises(codec.VersionError, match=rf"protocols \({version} and 5\). Upgrade shardctl") as refusal:
        codec.decode_for_broker(msgspec.msgpack.encode({"version": version, "message": message}))
    answer = codec.encode(m.Refused(Failure.of(refusal.value)))
    assert msgspec.msgpack.decode(answer)["version"] == 1
    assert codec.decode_for_worker(answer).failure.message == str(refusal.value)
