"""Timing shardctl end to end: at the client, through the broker."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from benchmarks.programs import BenchmarkError
from benchmarks.rows import DECODED_TOKENS, LONG_CONTEXT, Decode, Layout, Prefill, Workload
from shardctl import Client, LocalCluster
from shardctl.shared.models.dtypes import Dtype
from shardctl.shared.paths import cache_folder

_CONTEXT = LONG_CONTEXT + 4 * DECODED_TOKENS
# Room for a cached context beside a running one.
_KV_TOKENS = 2 * _CONTEXT
_READY_TIMEOUT_SECONDS = 900
# Ordinary tokens in both models' vocabularies.
_PROMPT_IDS = range(100, 40_000)


@dataclass(frozen=True)
class Served:
    """A running cluster, and a client of it."""

    cluster: LocalCluster
    client: Client


@contextmanager
def serve(
    location: str,
    dtype: Dtype | Literal["auto"],
    layout: Layout,
    context: int = _CONTEXT,
    kv_tokens: int = _KV_TOKENS,
    engine: str = "auto",
    device: str | None = None,
) -> Iterator[Served]:
    """A cluster that has answered once."""
    cluster = LocalCluster(
        model=location,
        workers=layout.workers,
        threads=layout.threads,
        tensor_parallel=layout.ranks,
        optimize=layout.optimize,
        dtype=dtype,
        context=context,
        kv_tokens=kv_tokens,
        engine=engine,
        device=device,
        draft="off",  # random models and repeated tokens are too easy to guess
    )
    with cluster, Client(cluster.address) as client:
        client.wait_ready(timeout=_READY_TIMEOUT_SECONDS)
        _token_times(client, _prompt(2), 2)
        yield Served(cluster, client)


def mapped_weight_bytes(worker_pid: int) -> int:
    mapped = {Path(mapping.path) for mapping in psutil.Process(worker_pid).memory_maps()}
    files = [path for path in mapped if path.is_relative_to(cache_folder())]
    if not files:
        raise BenchmarkError(f"The worker maps no converted weights from {cache_folder()}.")
    return sum(file.stat().st_size for file in files)


def tokens_per_second(client: Client, workload: Workload) -> float:
    if isinstance(workload, Prefill):
        prompt = _prompt(workload.tokens)
        start = time.perf_counter()
        return workload.tokens / (_token_times(client, prompt, 1)[0] - start)
    return _decode_speed(client, workload)


def _decode_speed(client: Client, workload: Decode) -> float:
    """From the first token of the earliest stream to the last of the latest. First tokens belong to the prompt."""
    # The cache only spares later repeats the untimed fill of a long context, as llama-bench's saved state does.
    keep_context = workload.depth == LONG_CONTEXT

    def follow(stream: int) -> list[float]:
        return _token_times(client, _prompt(workload.depth, stream), workload.tokens + 1, keep_context)

    with ThreadPoolExecutor(workload.streams) as pool:
        times = [moment for stream in pool.map(follow, range(workload.streams)) for moment in stream]
    return workload.streams * workload.tokens / (max(times) - min(times))


def _prompt(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(_PROMPT_IDS, k=length)


def _token_times(client: Client, prompt: list[int], count: int, prefix_cache: bool = False) -> list[float]:
    events = client.stream(prompt, max_tokens=count, temperature=0, ignore_eos=True, prefix_cache=prefix_cache)
    times = [time.perf_counter() for event in events if event.token is not None]
    if len(times) != count:
        raise BenchmarkError(f"shardctl was asked for {count} tokens and gave {len(times)}.")
    return times
