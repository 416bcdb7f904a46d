"""As much of the Hugging Face Hub as shardctl uses, on loopback. Every model it has is the same folder."""

import contextlib
import hashlib
import json
import re
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants

from tests.models import TINY

OPEN, GATED, STALLING, BUSY = "test/open", "test/gated", "test/stalling", "test/busy"
TOKEN = "hf_accepted"

_PATH = re.compile(r"(?:/api/models)?/(?P<model>[^/]+/[^/]+)(?:/(?P<route>\w+)/(?P<revision>[^/]+)(?:/(?P<file>.+))?)?")


class Hub(ThreadingHTTPServer):
    """`faults` are spent one on each request for tensors: an HTTP status, "cut", "whole" or "elsewhere"."""

    def __init__(self, cache, folder=TINY):
        super().__init__(("127.0.0.1", 0), _Handler)
        files = [file for file in Path(folder).rglob("*") if file.is_file()]
        self.files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        self.digests = {name: hashlib.sha1(content).hexdigest() for name, content in self.files.items()}
        self.commit = secrets.token_hex(20)  # or weights that an earlier test converted would spare the download
        self.faults = []
        self.cdn = None  # the address to which requests for tensors are redirected
        self.api_status = 200  # of the answer that names a commit
        self.lists_subfolders = True
        self.sent = []  # the size of each answer from a weights file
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

    def serve_this_process(self, monkeypatch):
        """The library has read its variables already, so its constants are set instead."""
        endpoint = self.env["HF_ENDPOINT"]
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", self.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match, hub = _PATH.fullmatch(self.path.partition("?")[0]), self.server
        model, route, revision, file = match.groups() if match else (None,) * 4
        if model == BUSY:
            self._send(503)
        elif model not in (OPEN, GATED, STALLING):
            self._send(401, {"X-Error-Code": "RepoNotFound"})
        elif revision not in (None, "main", hub.commit):
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif route == "tree" and "recursive=true" in self.path and not hub.lists_subfolders:
            self._send(404)
        elif route == "tree":
            files = {name: each for name, each in hub.files.items() if hub.lists_subfolders or "/" not in name}
            listing = [{"type": "file", "path": n, "size": len(c), "oid": hub.digests[n]} for n, c in files.items()]
            self._send(200, body=json.dumps(listing).encode())
        elif route != "resolve":
            self._send(hub.api_status, body=json.dumps({"id": model, "sha": hub.commit}).encode())
        elif model == GATED and self.headers["Authorization"] != f"Bearer {TOKEN}":  # its listing is public
            self._send(401, {"X-Error-Code": "GatedRepo"})
        elif file not in hub.files:
            self._send(404)
        else:
            self._send_file(model, file)

    def do_HEAD(self):
        self.do_GET()

    def _send_file(self, model, file):
        hub, content = self.server, self.server.files[file]
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{hub.digests[file]}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(wanted[1]), int(wanted[2]) + 1) if wanted else (0, len(content))
        is_for_tensors = start > 8
        fault = hub.faults.pop(0) if is_for_tensors and hub.faults else None
        if is_for_tensors and model == STALLING:
            hub.has_stalled.set()
            hub.is_closing.wait()
        elif is_for_tensors and hub.cdn:
            self._send(302, {"Location": hub.cdn + self.path})
        elif isinstance(fault, int):
            self._send(fault, {"Retry-After": 0})
        else:
            is_partial = wanted and fault != "whole"
            start, end = (start + (fault == "elsewhere"), end) if is_partial else (0, len(content))
            if is_partial:
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
            body = content[start : (start + end) // 2 if fault == "cut" else end]
            if file.endswith((".safetensors", ".gguf")) and self.command == "GET":
                hub.sent.append(len(body))
            self._send(206 if is_partial else 200, headers | {"Content-Length": end - start}, body)

    def _send(self, status, headers=None, body=b""):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, *_):
        pass
