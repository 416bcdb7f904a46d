"""What one user's heavy requests cost another: its wait for one token, and the memory of the gateway and the broker.

Run as `python -m benchmarks.heavy_requests`, on Linux. It fails if a target is missed.
"""

import argparse
import http.client
import itertools
import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.models import SMOL
from benchmarks.processes import Processes
from benchmarks.programs import BenchmarkError
from shardctl import Client

Json = dict[str, Any]

_MAX_WAIT_SECONDS = 1.0
# What a process may keep of all the cases together, since an allocator cannot give back a page that is partly in use.
_MAX_KEPT_BYTES = 30_000_000
# How far each process may grow before the kernel refuses it memory.
_CAP_BYTES = 1_000_000_000
# An answer that lasts longer is hung up on, since 128 choices of 400 tokens take minutes.
_SERVED_SECONDS = 6.0
_REFUSED_REPEATS = 3
_SETTLE_SECONDS = 4.0
_PROBE_GAP_SECONDS = 0.1
_LOADS = {"Usual": (1, 1), "10 times the size": (10, 1), "10 at once": (1, 10)}  # the scale, and how many


def _chat(text: str, **fields: object) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def _text(size: int) -> str:
    return "word " * (size // 5)


def _deep_schema(scale: int) -> Json:
    count = 1000 * scale
    definitions: Json = {
        f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(count)
    }
    schema = {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{count}": {"type": "string"}}}
    return _chat("Hi", response_format={"type": "json_schema", "json_schema": {"name": "deep", "schema": schema}})


def _long_descriptions(scale: int) -> Json:
    description = _text(7_000_000 * scale // 128)
    functions = [{"name": f"tool{n}", "description": description} for n in range(128)]
    return _chat("Hi", tools=[{"type": "function", "function": function} for function in functions])


def _long_arguments(scale: int) -> Json:
    function = {"name": "write", "arguments": json.dumps({"text": _text(3_000_000 * scale)})}
    messages = [
        {"role": "user", "content": "Write it."},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ]
    return {"messages": messages, "max_tokens": 1}


_CASES: dict[str, Callable[[int], Json]] = {
    "A schema of 1,000 nested `$defs`": _deep_schema,
    "7 MB in 128 tool descriptions": _long_descriptions,
    "3 MB in a past call's arguments": _long_arguments,
    "A 7 MB prompt with `n: 128`": lambda scale: _chat(_text(7_000_000 * scale), n=128),
    "`n: 128, max_tokens: 400`": lambda scale: _chat("Tell a story.", n=128, max_tokens=400 * scale, ignore_eos=True),
}


@dataclass
class WatchedProcess:
    """A process under a cap on its memory."""

    process: psutil.Process
    resting_bytes: int = 0  # before the first heavy request

    def begin(self) -> None:
        usage = self.process.memory_info()
        self.resting_bytes = usage.rss
        self.process.rlimit(psutil.RLIMIT_DATA, (usage.data + _CAP_BYTES,) * 2)

    def reset_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    @property
    def peak_bytes(self) -> int:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))

    @property
    def kept_bytes(self) -> int:
        return int(self.process.memory_info().rss) - self.resting_bytes


class Gateway:
    """The HTTP side of the cluster. Both users have one address and no `user` field, which is the harder case."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._questions = itertools.count()

    def post(self, body: bytes, timeout: float) -> int:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=timeout)) as connection:
            connection.connect()
            with suppress(ConnectionError):  # a refusal may come before all is sent
                connection.request("POST", "/v1/chat/completions", body)
            response = connection.getresponse()
            response.read()
            return response.status

    def seconds_for_one_token(self) -> float:
        body = json.dumps(_chat(f"What follows {next(self._questions)}?")).encode()
        start = time.perf_counter()
        if (status := self.post(body, timeout=120)) != 200:
            raise BenchmarkError(f"The one-token request got status {status}.")
        return time.perf_counter() - start

    def send_heavy(self, body: bytes) -> Iterator[str]:
        """Yield each outcome. A request that is refused is sent again."""
        for _ in range(_REFUSED_REPEATS):
            try:
                yield str(self.post(body, timeout=_SERVED_SECONDS))
            except TimeoutError:
                yield "hung up"
                return


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.heavy_requests", description=__doc__)
    parser.add_argument("--model", default=SMOL, help="default: %(default)s")
    parser.add_argument("--dtype", default="auto", help="default: %(default)s")
    options = parser.parse_args()
    with Processes() as processes, Client(processes.address, connect_timeout=60) as client:
        broker = processes.broker("--model", options.model, "--dtype", options.dtype)
        gateway, port = processes.gateway()
        processes.worker("a", threads=2)
        client.wait_ready(timeout=900)
        watched = [WatchedProcess(psutil.Process(each.pid)) for each in (gateway, broker)]
        try:
            misses = _measure(Gateway(port), watched, client)
        except (BenchmarkError, OSError) as error:
            sys.exit(str(error))
    if misses:
        sys.exit("\n".join(misses))


def _measure(gateway: Gateway, watched: list[WatchedProcess], client: Client) -> list[str]:
    """Print the table, and return the targets that were missed."""
    _warm_up, *alone = [gateway.seconds_for_one_token() for _ in range(6)]
    for each in watched:
        each.begin()
    resting = " and ".join(f"{each.resting_bytes / 1e6:.0f}" for each in watched)
    print(f"Alone, one token takes up to {max(alone):.2f} s. The gateway and the broker rest at {resting} MB.\n")
    print("| Request | Load | Outcomes | Longest wait, s | Gateway: peak, after, MB | Broker: peak, after, MB |")
    print("|---|---|---|---|---|---|")
    misses = []
    for (case, make), (load, (scale, count)) in itertools.product(_CASES.items(), _LOADS.items()):
        body = json.dumps(make(scale)).encode()
        for each in watched:
            each.reset_peak()
        outcomes, wait = _run_beside(gateway, body, count)
        _settle(watched, client)
        memory = [
            f"{each.peak_bytes / 1e6:.0f}, {(each.resting_bytes + each.kept_bytes) / 1e6:.0f}" for each in watched
        ]
        described = ", ".join(f"{outcome} ({times})" for outcome, times in sorted(outcomes.items()))
        print(f"| {case} | {load} | {described} | {wait:.2f} | {' | '.join(memory)} |", flush=True)
        if wait >= _MAX_WAIT_SECONDS:
            misses.append(f"{case}, {load}: the other user waited {wait:.2f} s.")
        if (kept := max(each.kept_bytes for each in watched)) > _MAX_KEPT_BYTES:
            misses.append(f"{case}, {load}: {kept / 1e6:.0f} MB were not given back.")
        if any(outcome.startswith("5") for outcome in outcomes):
            misses.append(f"{case}, {load}: the server failed at it.")
    return misses


def _run_beside(gateway: Gateway, body: bytes, count: int) -> tuple[Counter[str], float]:
    """Ask for one token again and again while the heavy requests last. Return their outcomes and its longest wait."""
    with ThreadPoolExecutor(count) as pool:
        senders = [pool.submit(list, gateway.send_heavy(body)) for _ in range(count)]
        waits = [gateway.seconds_for_one_token()]
        while not all(sender.done() for sender in senders):
            waits.append(gateway.seconds_for_one_token())
            time.sleep(_PROBE_GAP_SECONDS)
    return Counter(outcome for sender in senders for outcome in sender.result()), max(waits)


def _settle(watched: list[WatchedProcess], client: Client) -> None:
    """Wait until nothing runs and the memory is back, but not for long."""
    deadline = time.monotonic() + _SETTLE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.2)
        is_idle = not any(client.status()["requests"].values())
        if is_idle and all(each.kept_bytes < _MAX_KEPT_BYTES / 3 for each in watched):
            return


if __name__ == "__main__":
    main()
