"""The peak memory of workers that convert their shards for the first time, load them and run them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.models import Models
from benchmarks.ours import mapped_weight_bytes, serve, tokens_per_second
from benchmarks.results import Measurement
from benchmarks.rows import TWO_WORKERS, Decode, Prefill
from shardctl.shared.models.dtypes import Dtype

# Small, so that a pool which is hardly touched leaves the peak close to the shard's size.
_KV_TOKENS = 1024


def measure_memory(models: Models, model: str, dtypes: Sequence[Dtype]) -> Iterator[Measurement]:
    """Report the worker with the highest peak. The caller sees to it that nothing is converted yet."""
    for dtype in dtypes:
        with serve(models.location(model), dtype, TWO_WORKERS, _KV_TOKENS, _KV_TOKENS) as served:
            tokens_per_second(served.client, Prefill())
            tokens_per_second(served.client, Decode())
            # The status has no process ids, so shards and processes are paired by size.
            shards = sorted(served.client.status()["models"][0]["shards"], key=lambda shard: shard["weight_bytes"])
            pids = sorted(served.cluster.worker_pids, key=mapped_weight_bytes)
            peaks = [_peak(model, dtype, pid, shard) for pid, shard in zip(pids, shards, strict=True)]
        yield max(peaks, key=lambda peak: peak.values[0])


def peak_bytes(pid: int) -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024


def _peak(model: str, dtype: Dtype, pid: int, shard: dict[str, Any]) -> Measurement:
    weights = shard["weight_bytes"]
    pool = shard["kv_bytes"]
    start, end = shard["layers"]
    detail = f"layers {start} to {end - 1}: {weights / 1e6:.0f} MB of weights, {pool / 1e6:.0f} MB of KV pool"
    return Measurement("A worker's peak memory", model, dtype, [peak_bytes(pid) / 1e6], "MB", detail)
