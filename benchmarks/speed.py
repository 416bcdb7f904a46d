"""The speeds of `ROWS`. The baseline and shardctl take turns, for every repeat."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from benchmarks.machine import wait_until_idle
from benchmarks.models import Models
from benchmarks.ours import serve, tokens_per_second
from benchmarks.peer import Peer
from benchmarks.results import Speed
from benchmarks.rows import ROWS, Workload
from shardctl import Client
from shardctl.shared.models.dtypes import Dtype

Measure = Callable[[], float]


def take_turns(
    client: Client, workload: Workload, measure_other: Measure, repeats: int
) -> tuple[list[float], list[float]]:
    """Our tokens/s in each repeat, and the other side's."""
    ours = []
    against = []
    for _ in range(repeats):
        wait_until_idle()
        against.append(measure_other())
        wait_until_idle()
        ours.append(tokens_per_second(client, workload))
    return ours, against


class SpeedRows:
    """The rows of one model."""

    def __init__(self, models: Models, model: str, repeats: int) -> None:
        self._models = models
        self._model = model
        self._repeats = repeats
        # By row. Attention does not read the weights, so one trial serves every dtype.
        self._flash_attention: dict[str, str] = {}

    def measure(self, rows: Sequence[str], dtype: Dtype) -> Iterator[Speed]:
        rows = [row for row in rows if self._model in ROWS[row].models]
        for layout in dict.fromkeys(ROWS[row].layout for row in rows):
            sharing_a_cluster = [row for row in rows if ROWS[row].layout == layout and dtype in ROWS[row].dtypes]
            if sharing_a_cluster:
                with serve(self._models.location(self._model), dtype, layout) as served:
                    for row in sharing_a_cluster:
                        yield self._compare(row, dtype, served.client)

    def _compare(self, row: str, dtype: Dtype, client: Client) -> Speed:
        wait_until_idle()
        with self._other_side(row, dtype) as (name, measure_other):
            ours, against = take_turns(client, ROWS[row].workload, measure_other, self._repeats)
        return Speed(row=row, model=self._model, dtype=dtype, ours=ours, against=against, against_name=name)

    @contextmanager
    def _other_side(self, row: str, dtype: Dtype) -> Iterator[tuple[str, Measure]]:
        layout = ROWS[row].layout
        workload = ROWS[row].workload
        baseline = ROWS[row].baseline
        if baseline:
            with serve(self._models.location(self._model), dtype, baseline) as served:
                threads = "1 thread" if baseline.threads == 1 else f"{baseline.threads} threads"
                name = f"shardctl, 1 worker of {threads}"
                yield name, partial(tokens_per_second, served.client, workload)
            return
        peer = Peer(self._models.llama_cpp / "bin", self._models.gguf(self._model, dtype), layout)
        if row not in self._flash_attention:
            self._flash_attention[row] = peer.better_flash_attention(workload)
        setting = self._flash_attention[row]
        with peer.measuring(workload, setting, self._repeats) as measure:
            program = "llama.cpp RPC" if layout.workers > 1 else "llama.cpp"
            yield f"{program}, -fa {setting}", measure
