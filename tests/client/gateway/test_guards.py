"""Who may use a gateway."""

import socket
import ssl
import subprocess

import httpx
import pytest

from shardctl.broker.auth.keyring import Keyring
from shardctl.client.gateway.app import _ROUTES
from shardctl.client.gateway.settings import MAX_BODY_BYTES, GatewaySettings
from shardctl.shared.net.address import Address
from tests.cli.outcomes import assert_fails
from tests.client.gateway.waiting import connect
from tests.exhaustive import exhaustive
from tests.models import TINY
from tests.processes import wait_until

ELSEWHERE = "https://chat.example.org"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": ELSEWHERE}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"host": "rebound.example.org"}, 403),
        ({"host": "127.0.0.1.example.org", "origin": "http://127.0.0.1.example.org"}, 403),
        ({"host": "[", "origin": "http://["}, 403),
        ({"host": "localhost:9", "origin": "http://localhost:9"}, 200),
        ({"host": "[::1]:9"}, 200),
    ],
)
def test_a_page_elsewhere_cannot_use_an_open_gateway(tiny, headers, status):
    reply = tiny.post("/v1/completions", content='{"prompt": "Hi"}', headers=headers | {"content-type": "text/plain"})
    assert (reply.status_code, tiny.get("/status", headers=headers).status_code) == (status, status)
    assert "access-control-allow-origin" not in reply.headers


def test_one_origin_is_admitted(processes, tiny_cluster):
    port = processes.port + 2
    processes.start("gateway", "--broker", tiny_cluster.address, "--http-port", port, "--allow-origin", f"{ELSEWHERE}/")
    with connect(processes.url) as http:
        asking = {
            "origin": ELSEWHERE,
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        assert http.options("/v1/messages", headers=asking).headers["access-control-allow-origin"] == ELSEWHERE
        reply = http.post("/v1/completions", json={"prompt": "Hi", "stream": True}, headers={"origin": ELSEWHERE})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, ELSEWHERE)
        assert http.get("/status", headers={"origin": ELSEWHERE + ":8"}).status_code == 403


def test_a_body_over_the_limit(tiny):
    reply = tiny.post("/v1/messages", content=(b" " * 1_000_000 for _ in range(MAX_BODY_BYTES // 1_000_000 + 1)))
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")


def test_only_the_pages_own_files_are_served(tiny):
    assert tiny.get("/").headers["content-security-policy"].startswith("default-src 'self'")
    assert [tiny.get(path).status_code for path in ("/web/..%2Fapp.py", "/web/app.py", "/docs", "/openapi.json")] == [
        404
    ] * 4


@pytest.mark.parametrize(("host", "needs_key"), [("0.0.0.0", True), ("::", True), ("192.0.2.1", True), ("::1", False)])
def test_off_loopback_a_key_is_always_needed(host, needs_key):
    assert GatewaySettings(Address(host, 1), "127.0.0.1:1").needs_key == needs_key


def test_with_keys_over_tls(processes, tmp_path):
    cert, secret = tmp_path / "cert.pem", tmp_path / "key.pem"
    making = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", secret]
    subprocess.run(
        [*making, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    broker = processes.broker("--model", TINY, "--http", "--require-key", "--tls-cert", cert, "--tls-key", secret)
    key, foreign = processes.keys()["client"], Keyring(tmp_path / "other").key("client").reveal()
    with connect(processes.url.replace("http", "https"), verify=ssl.create_default_context(cafile=cert)) as http:

        def status(key):
            return http.get("/status", headers={"authorization": f"Bearer {key}"}).status_code

        assert {http.request(*route.split()).status_code for route in _ROUTES} == {401}
        assert http.get("/").status_code == 200
        assert [status(each) for each in ("wrong", foreign, key)] == [401, 401, 200]
        assert http.get("/v1/models", headers={"x-api-key": key, "host": "any.example.org"}).status_code == 200
        rotated = processes.keys("--rotate", "client")["client"]
        wait_until(lambda: status(key) == 401)
        assert (status(key), status(rotated)) == (401, 200)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{processes.url}/health", trust_env=False)
    assert not any(each in broker.log.read_text() for each in (key, foreign, rotated))


@exhaustive
def test_bad_options_are_named(processes, tmp_path):
    (tmp_path / "cert.pem").write_text("no")
    assert_fails(processes.run("gateway", "--tls-cert", tmp_path / "cert.pem"), 2, "cert.pem", "PEM")
    assert_fails(processes.run("gateway", "--allow-origin", "example.org"), 2, "not an origin")
    with socket.create_server(("127.0.0.1", processes.port + 2)):
        assert_fails(processes.run("broker", "--port", processes.port), 1, processes.port + 2, "--http-port")
