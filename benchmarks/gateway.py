"""Eight streams through HTTP, beside the same through the Python client.

Run as `python -m benchmarks.gateway`.
"""

import http.client
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

from benchmarks.results import spread
from shardctl import Client, LocalCluster
from shardctl.shared.models.dtypes import Dtype

_STREAMS = 8
_TOKENS = 64
_REPEATS = 9
_DTYPES: tuple[Dtype, ...] = ("bf16", "q4")


def main() -> None:
    print("| Weights | Python client, tokens/s | HTTP | Ratio |\n|---|---|---|---|")
    for dtype in _DTYPES:
        with LocalCluster(workers=2, dtype=dtype, draft="off", http=True) as cluster, Client(cluster.address) as client:
            client.wait_ready()
            ways = partial(_from_python, client), partial(_over_http, urlsplit(cluster.url or "").netloc)
            _warm_up, *rounds = [[_tokens_per_second(way) for way in ways] for _ in range(1 + _REPEATS)]
        direct, through = zip(*rounds, strict=True)
        cells = " | ".join(spread(v, 0) for v in (direct, through))
        print(f"| {dtype} | {cells} | {statistics.median(through) / statistics.median(direct):.2f} |", flush=True)


def _tokens_per_second(ask: Callable[[list[dict[str, str]]], int]) -> float:
    prompts = [[{"role": "user", "content": f"Tell me about the number {stream}."}] for stream in range(_STREAMS)]
    started = time.perf_counter()
    with ThreadPoolExecutor(_STREAMS) as pool:
        return sum(pool.map(ask, prompts)) / (time.perf_counter() - started)


def _from_python(client: Client, messages: list[dict[str, str]]) -> int:
    events = client.stream(messages, max_tokens=_TOKENS, temperature=0, ignore_eos=True, prefix_cache=False)
    return sum(1 for event in events if event.token is not None)


def _over_http(address: str, messages: list[dict[str, str]]) -> int:
    """With the standard library, since an SDK's own parsing would take processor time from the workers."""
    body = {"messages": messages, "max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True, "cache_prompt": False}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    chunks = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    connection.close()
    return int(chunks[-1]["usage"]["completion_tokens"])


if __name__ == "__main__":
    main()
