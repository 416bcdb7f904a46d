"""As much of the Hugging Face Hub as shardctl uses, on loopback. Every model it has is the tiny one."""

import contextlib
import hashlib
import json
import re
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.models import TINY

OPEN, GATED, STALLING, BUSY = "test/open", "test/gated", "test/stalling", "test/busy"
TOKEN = "hf_accepted"

_FILES = {file.name: file.read_bytes() for file in Path(TINY).iterdir()}
_PATH = re.compile(r"(?:/api/models)?/(?P<model>[^/]+/[^/]+)(?:/(?P<route>\w+)/(?P<revision>[^/]+)(?:/(?P<file>.+))?)?")


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commit = secrets.token_hex(20)  # or weights that an earlier test converted would spare the download
        self.has_stalled = threading.Event()
        self.is_closing = threading.Event()
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = _PATH.fullmatch(self.path.partition("?")[0])
        model, route, revision, file = match.groups() if match else (None,) * 4
        if model == BUSY:
            self._send(503)
        elif model not in (OPEN, GATED, STALLING):
            self._send(401, {"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", self.server.commit):
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif route == "tree":
            listing = [{"type": "file", "path": n, "size": len(c), "oid": _digest(c)} for n, c in _FILES.items()]
            self._send(200, body=json.dumps(listing).encode())
        elif route != "resolve":
            self._send(200, body=json.dumps({"id": model, "sha": self.server.commit}).encode())
        elif model == GATED and self.headers["Authorization"] != f"Bearer {TOKEN}":  # its listing is public
            self._send(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._send_file(model, file)

    def do_HEAD(self):
        self.do_GET()

    def _send_file(self, model, file):
        content = _FILES[file]
        headers = {"X-Repo-Commit": self.server.commit, "ETag": f'"{_digest(content)}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            self._send(206, headers, content[int(wanted[1]) : int(wanted[2]) + 1])
        elif (model, file, self.command) == (STALLING, "model.safetensors", "GET"):
            self.server.has_stalled.set()
            self.server.is_closing.wait()
        else:
            self._send(200, headers, content)

    def _send(self, status, headers=None, body=b""):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
