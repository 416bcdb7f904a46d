"""How long the steps of one replica take for any number of rows, and the sizes of step that follow from that."""

from shardctl.broker.core.planning import costs
from shardctl.broker.core.planning.plan import Replica
from shardctl.broker.core.planning.shard_sizes import Workload, sizes_of
from shardctl.shared.models.spec import Model

# Beside streams, a chunk of a prompt may take as long as so many of their steps.
_STEPS_FOR_A_CHUNK = 6
_UNNOTICED_SECONDS = 0.05
# It is longer if a prompt would otherwise be read this many times slower than in the largest chunks.
_MOST_SLOWDOWN = 2
_AS_FAST = 1.02  # fewer steps cost less in ways that are not predicted
_CHUNK_MULTIPLE = 16  # so that tiles of rows are full
# A step decodes several tokens by itself only while its streams seem to flow.
_SECONDS_FOR_ROUNDS = 0.04
_MAX_ROUNDS = 8
# The norm that combines a step's two waits: 1 would add them, and infinity take the longer. Fitted on the cpu engine.
_OVERLAP = 4


class StepTimes:
    """Predicted seconds, at the speeds that the replica's machines have."""

    def __init__(self, model: Model, replica: Replica) -> None:
        self.stage_count = len(replica)
        self.workers = [stage.group[0].name for stage in replica]
        self._stages = [(stage, sizes_of(stage.specs(model)[0])) for stage in replica]
        self._known: dict[Workload, list[float]] = {}
        working = sum(max(waits) for waits in self._waits(costs.ONE_STREAM))
        # The hops to each stage and back, during which no worker is busy.
        self.link_seconds = max(costs.step_seconds(model, replica) - working, 0.0)

    def of_streams(self, streams: int, rows_each: int = 1) -> list[float]:
        """For each stage, a step that samples so many rows of so many streams."""
        rows = streams * rows_each
        return self._seconds(Workload.of_streams(streams)._replace(rows=rows, sampled=rows))

    def rounds(self, streams: int) -> int:
        """How many tokens of each stream one step should decode, to spare the way through the broker."""
        return max(min(int(_SECONDS_FOR_ROUNDS / sum(self.of_streams(streams))), _MAX_ROUNDS), 1)

    def fastest_chunk(self, prompt_tokens: int, step_tokens: int) -> int:
        """The size that reads a prompt soonest. Large chunks share the weights, and small ones fill a pipeline."""

        def seconds(chunk: int) -> float:
            earlier, last = divmod(prompt_tokens - 1, chunk)
            first = self._of_chunk(min(chunk, prompt_tokens))
            filling = sum(first) - max(first)
            return filling + earlier * max(first) + max(self._of_chunk(last + 1))

        predicted = {chunk: seconds(chunk) for chunk in _chunk_sizes(step_tokens)}
        soonest = min(predicted.values())
        return max(chunk for chunk in predicted if predicted[chunk] <= _AS_FAST * soonest)

    def considerate_chunk(self, step_tokens: int) -> int:
        """The size for a step that streams are waiting for."""
        sizes = _chunk_sizes(step_tokens)
        seconds = {chunk: max(self._of_chunk(chunk)) for chunk in sizes}
        allowed = max(_STEPS_FOR_A_CHUNK * max(self.of_streams(1)), _UNNOTICED_SECONDS)
        slowest_rate = step_tokens / seconds[step_tokens] / _MOST_SLOWDOWN
        efficient = next(chunk for chunk in sizes if chunk / seconds[chunk] >= slowest_rate)
        return max([efficient, *(chunk for chunk in sizes if seconds[chunk] <= allowed)])

    def _of_chunk(self, rows: int) -> list[float]:
        return self._seconds(costs.ONE_STREAM._replace(rows=rows, sampled=0))

    def _seconds(self, workload: Workload) -> list[float]:
        """Where memory and arithmetic take about as long, neither hides all of the other."""
        if workload not in self._known:
            self._known[workload] = [
                (memory**_OVERLAP + arithmetic**_OVERLAP) ** (1 / _OVERLAP)
                for memory, arithmetic in self._waits(workload)
            ]
        return self._known[workload]

    def _waits(self, workload: Workload) -> list[tuple[float, float]]:
        return [
            costs.waits(stage.group[0].speeds, sizes.work(stage.start, stage.end, workload))
            for stage, sizes in self._stages
        ]


def _chunk_sizes(step_tokens: int) -> list[int]:
    return [*range(_CHUNK_MULTIPLE, step_tokens, _CHUNK_MULTIPLE), step_tokens]
