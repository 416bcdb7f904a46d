"""Schemas and tools from Python: on every engine, and through a failover."""

import json

import pytest

from shardctl import Client, InvalidRequestError, LocalCluster
from tests.checkpoints import edit_json, make_variant
from tests.cluster.streams import stages, totals, wait_for_stages
from tests.engines import ENGINES, need
from tests.exhaustive import exhaustive, matrix
from tests.models import TINY
from tests.processes import READY_SECONDS, wait_until

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"digits": {"type": "string", "pattern": "^[0-9]{30}$"}, "sign": {"enum": ["你好🦙", "-"]}},
    "required": ["digits", "sign"],
    "additionalProperties": False,
}


def assert_fits(text, any_order=False):
    value = json.loads(text)
    keys = sorted(value) if any_order else list(value)
    assert (keys, len(value["digits"]), value["digits"].isdigit()) == (["digits", "sign"], 30, True)
    assert value["sign"] in ("你好🦙", "-")


@matrix("engine", ENGINES)
def test_a_schema_is_enforced_on_every_engine(engine):
    with LocalCluster(TINY, 1, engine=need(engine), dtype="f32") as cluster, Client(cluster.address) as client:
        client.wait_ready(READY_SECONDS)
        reply = client.generate(HI, json_schema=SCHEMA, seed=1, logit_bias={10: 100})
    assert reply.finish_reason == "stop"
    assert_fits(reply.text)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"json_schema": {"type": "thing"}}, "json_schema cannot be enforced"),
        ({"json_schema": "object"}, "json_schema is not valid"),
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"name": 'a"b'}]}, "tool name"),
        ({"tools": [{"name": "a"}] * 2}, "a name of its own"),
        ({"tools": [{"name": "a"}], "tool_choice": "b"}, "the tool 'b'"),
        ({"tool_choice": "required"}, "asks for a tool"),
    ],
)
def test_bad_forms(client, keywords, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        client.generate(HI, **keywords)


@exhaustive
def test_a_call_goes_on_through_the_loss_of_a_worker_and_of_the_broker(rig, tmp_path):
    folder = make_variant("llama-2", tmp_path / "model")
    edit_json(folder / "config.json", max_position_embeddings=1024)
    rig.start("ab", "--model", folder)
    keywords = {"tools": [{"name": "dial", "parameters": SCHEMA}], "tool_choice": "dial", "seed": 1}
    expected, linger, pieces = rig.client.generate(HI, **keywords), rig.processes.folder / "linger", []
    assert_fits(expected.tool_calls[0].arguments, any_order=True)

    linger.write_text("0.02")
    for number, event in enumerate(rig.client.stream(HI, **keywords)):
        pieces += event.tool_calls
        if number == 55:
            linger.write_text("0.1")
            rig.workers[stages(rig.client)[-1]].kill()
            # Drafted tokens arrive several at once, so the next few may be from before the kill.
            wait_until(lambda: totals(rig.client)["failovers"] and rig.client.status()["requests"]["running"])
        if number == 60:
            assert (totals(rig.client)["failovers"], rig.client.status()["requests"]["running"]) == (1, 1)
            rig.broker.kill()
            rig.broker.wait()
            linger.unlink()
            rig.processes.broker()
            wait_for_stages(rig.client, 1)
    (call,) = event.reply.tool_calls
    assert (event.reply.tokens, call.name, call.arguments) == (
        expected.tokens,
        "dial",
        expected.tool_calls[0].arguments,
    )
    assert ({piece.id for piece in pieces}, "".join(piece.arguments for piece in pieces)) == ({call.id}, call.arguments)
    assert len(pieces) > 30
