"""The planner's tokens/s for one stream beside the measured ones.

Run as `python -m benchmarks.prediction`.
"""

import itertools
import statistics
from contextlib import nullcontext

from benchmarks.delay import delayed
from benchmarks.ours import tokens_per_second
from benchmarks.processes import Processes
from benchmarks.results import spread
from benchmarks.rows import Decode
from shardctl import Client
from shardctl.local import DEFAULT_MODEL
from shardctl.shared.models.dtypes import Dtype

_CLUSTERS = 5
_DTYPES: tuple[Dtype, ...] = ("q4", "q8", "bf16")
# The context that predictions are for.
_WORKLOAD = Decode(depth=240)


def main() -> None:
    print("| Weights | Workers | Added delay | Measured, tokens/s | Predicted at first | And after one answer |")
    print("|---|---|---|---|---|---|")
    for dtype, workers, delay in itertools.product(_DTYPES, (1, 2), (0, 2)):
        measured, *ratios = zip(*(_measure(dtype, workers, delay) for _ in range(_CLUSTERS)), strict=True)
        cells = [spread(measured, 1), *(spread(each, 2) for each in ratios)]
        print(f"| {dtype} | {workers} | {f'{delay} ms' if delay else 'none'} | {' | '.join(cells)} |", flush=True)


def _measure(dtype: Dtype, workers: int, delay_ms: float) -> tuple[float, float, float]:
    """On a new cluster: the speed of its later answers, and the two predictions over that."""
    with Processes() as processes, Client(processes.address) as client:
        model = "--model", DEFAULT_MODEL, "--dtype", dtype, "--draft", "off"
        processes.broker(*model, "--min-workers", workers, "--stages", workers)
        client.status()
        with delayed(processes.port, delay_ms / 1000) if delay_ms else nullcontext(None) as address:
            for number in range(workers):
                processes.worker(str(number), 2 // workers, address)
            client.wait_ready(timeout=600)
            at_first = _predicted(client)
            tokens_per_second(client, _WORKLOAD)
            later = _predicted(client)
            measured = statistics.median(tokens_per_second(client, _WORKLOAD) for _ in range(3))
    return measured, at_first / measured, later / measured


def _predicted(client: Client) -> float:
    return float(client.status()["models"][0]["predicted_tokens_per_second"])


if __name__ == "__main__":
    main()
