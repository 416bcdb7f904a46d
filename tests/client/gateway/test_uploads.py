"""Large uploads, which must neither stall a gateway nor fill its memory."""

import asyncio
import socket
from contextlib import ExitStack

from shardctl.client.gateway.completion import _prompt_and_pictures
from shardctl.client.gateway.settings import MAX_OPEN_BODY_BYTES
from tests.mixed import RED, asking_about
from tests.processes import wait_until

UPLOAD_BYTES = 62_000_000


def status_of_asking(http, file):
    return http.post("/v1/chat/completions", json={"messages": asking_about(file), "max_tokens": 1}).status_code


def test_uploads_past_the_budget_are_refused_until_others_end_and_small_requests_go_on(mixed):
    large = RED + bytes(15_000_000)
    head = f"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: {UPLOAD_BYTES + 1}\r\n\r\n".encode()
    with ExitStack() as unfinished:
        for _ in range(MAX_OPEN_BODY_BYTES // UPLOAD_BYTES):
            upload = unfinished.enter_context(socket.create_connection((mixed.base_url.host, mixed.base_url.port)))
            upload.sendall(head + b"A" * UPLOAD_BYTES)
        assert [status_of_asking(mixed, file) for file in (RED, large, RED)] == [200, 429, 200]
    wait_until(lambda: status_of_asking(mixed, large) == 200)


def test_the_event_loop_goes_on_while_base64_is_decoded():
    file = bytes(3_000_000)

    async def decode():
        meanwhile = asyncio.create_task(asyncio.sleep(0))
        await asyncio.sleep(0)
        _, pictures = await _prompt_and_pictures(asking_about(file), can_see=True)
        return pictures, meanwhile.done()

    assert asyncio.run(decode()) == ((file,), True)
