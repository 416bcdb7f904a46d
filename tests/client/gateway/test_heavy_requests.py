"""A request with many choices costs the gateway little, and other users nothing."""

import asyncio
import gc
import weakref
from contextlib import closing

import pytest

from shardctl.client.gateway.client import GatewayClient
from shardctl.client.gateway.completion import CompletionRequest, RequestContext
from shardctl.client.gateway.ignored_fields import IGNORED_FIELDS_HEADER
from shardctl.client.gateway.settings import GatewaySettings
from shardctl.shared.errors import ContextLengthError
from shardctl.shared.net.address import Address


class RecordingClient(GatewayClient):
    def __init__(self, cluster):
        super().__init__(GatewaySettings(Address("127.0.0.1", 0), cluster.address), None)
        self.generations = []  # weak references
        self.senders = []

    def start(self, *arguments, **keywords):
        name, generation = super().start(*arguments, **keywords)
        self.generations.append(weakref.ref(generation))
        self.senders.append((generation.user, generation.group))
        return name, generation


async def complete(client, prompt, choices):
    with closing(RequestContext(client, "someone", operator=None)) as context:
        request = CompletionRequest(prompts=[prompt], keywords={"max_tokens": 1}, choices=choices)
        return await (await context.complete(None, request)).replies()


def test_a_huge_prompt_is_sent_once_and_freed_without_the_collector(tiny_cluster):
    async def run():
        async with RecordingClient(tiny_cluster) as client:
            with pytest.raises(ContextLengthError):
                await complete(client, "word " * 1_400_000, 128)
        return client.generations

    gc.disable()
    try:
        assert [reference() for reference in asyncio.run(run())] == [None]
    finally:
        gc.enable()


def test_the_choices_of_a_request_are_one_group(tiny_cluster):
    async def run():
        async with RecordingClient(tiny_cluster) as client:
            assert [len(await complete(client, "Hi", choices)) for choices in (1, 40, 2)] == [1, 40, 2]
        return client.senders

    single, *choices = asyncio.run(run())
    assert single == ("someone", None)
    assert (len(set(choices[:40])), len(set(choices)), single in choices) == (1, 2, False)


def test_the_user_field_is_not_among_the_ignored(tiny):
    reply = tiny.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1, "user": "ann"})
    assert (reply.status_code, IGNORED_FIELDS_HEADER in reply.headers) == (200, False)
