"""A job on the broker, as its client calls it."""

import time
from collections.abc import Iterable, Iterator, Sequence

from msgspec import msgpack

from shardctl.cli.terminal import say
from shardctl.cli.training.batches import pack_evenly
from shardctl.cli.training.dataset import Dataset
from shardctl.cli.training.output import BaseModel, LayerState, module_names, state_keys
from shardctl.client.admin import AdminClient
from shardctl.client.waiting import why_not_ready
from shardctl.shared.errors import (
    BrokerError,
    CapacityError,
    InvalidRequestError,
    JobInterruptedError,
    OverloadedError,
)
from shardctl.shared.models.training import TrainingSpec
from shardctl.shared.protocol import training as t
from shardctl.shared.protocol.codec import MAX_FRAME_BYTES
from shardctl.shared.protocol.status import ModelStatus

_POLL_SECONDS = 0.25
# The start of a version tells the weights. The rest of a folder's changes when it is only copied.
_WEIGHTS_DIGITS = 20
_VALIDATED_AT_ONCE = 64  # examples
# What may pass by itself once a job has been interrupted. The broker may not yet know that the last job is over.
_PASSING = (JobInterruptedError, BrokerError, CapacityError, OverloadedError)


def base_of(model: ModelStatus) -> BaseModel:
    if not (model.options and model.version and model.dtype and model.layers):
        raise BrokerError("This broker cannot train. Upgrade its shardctl.")
    return BaseModel(model.id, model.options.name, model.options.revision, model.version, model.dtype, model.layers)


def check_same_base(trained: BaseModel, served: BaseModel) -> None:
    if served.version[:_WEIGHTS_DIGITS] != trained.version[:_WEIGHTS_DIGITS]:
        raise InvalidRequestError(
            f"The checkpoint is for the model {trained.name} (version {trained.version:.12}), and {served.id} has "
            f"other weights (version {served.version:.12}). Serve that one, and name it with --model."
        )
    if served.dtype != trained.dtype:
        raise InvalidRequestError(
            f"The checkpoint is for the model with --dtype {trained.dtype}, and {served.id} has {served.dtype}."
        )


class RemoteJob:
    """Any call may raise `JobInterruptedError`, after which only `begin_again` helps."""

    def __init__(self, client: AdminClient, base: BaseModel, spec: TrainingSpec) -> None:
        self._client = client
        self._base = base
        self._spec = spec
        self._stages = 1

    def begin(self, wait: float) -> None:
        """A refusal is raised at once. Only a model that is not ready is waited for."""
        try:
            self._begin()
        except JobInterruptedError:
            self.begin_again(wait)

    def begin_again(self, wait: float) -> None:
        """Try for `wait` seconds, and say what stands in the way."""
        deadline = time.monotonic() + wait
        said: set[str] = set()
        while True:
            try:
                if reason := why_not_ready(self._client.find_model(self._base.id)):
                    raise JobInterruptedError(reason)
                self._begin()
                return
            except _PASSING as error:
                if time.monotonic() >= deadline:
                    raise JobInterruptedError(f"The job could not go on within {wait:g} s. {error}") from None
                if str(error) not in said:
                    said.add(str(error))
                    say(f"Waiting: {error}", "dim")
            time.sleep(_POLL_SECONDS)

    def end(self) -> None:
        self._client.train(t.End())

    def train(self, data: Dataset, indices: list[int], call: t.TrainOn) -> t.CallResult:
        """Its loss is the mean over the targets."""
        result = self._client.train(call, self._payload(data, indices))
        return t.CallResult(result.loss / sum(map(data.targets_of, indices)), result.gradient_norm)

    def mean_loss(self, data: Dataset, indices: Sequence[int]) -> float:
        total = 0.0
        for start in range(0, len(indices), _VALIDATED_AT_ONCE):
            some = list(indices[start : start + _VALIDATED_AT_ONCE])
            total += self._client.train(t.Validate(), self._payload(data, some)).loss
        return total / sum(map(data.targets_of, indices))

    def report(self, progress: t.TrainingProgress) -> None:
        self._client.train(t.Report(progress))

    def get_states(self) -> Iterator[LayerState]:
        for layer, part in state_keys(self._base.layers):
            yield LayerState(layer, part, self._client.train(t.GetState(layer, part)).state)

    def put_states(self, states: Iterable[LayerState]) -> None:
        for state in states:
            self._client.train(t.PutState(state.layer, state.part), state.file)

    def adapted_modules(self) -> list[str]:
        import safetensors.numpy

        files = (self._client.train(t.GetState(layer, "adapter")).state for layer in range(self._base.layers))
        return module_names(name for file in files for name in safetensors.numpy.load(file))

    def _begin(self) -> None:
        self._client.train(t.Begin(self._base.id, self._spec))
        model = self._client.find_model(self._base.id)
        if model.state != "ready":
            raise JobInterruptedError(f"{model.id} is not ready.")
        check_same_base(self._base, base_of(model))
        replicas = [shard.replica for shard in model.shards if shard.rank == 0]
        self._stages = max(map(replicas.count, replicas), default=1)

    def _payload(self, data: Dataset, indices: list[int]) -> bytes:
        rows = {index: data.rows_of(index) for index in indices}
        packed = pack_evenly(indices, rows, self._spec.micro_batch_tokens, self._stages)
        payload = msgpack.encode([data.micro_batch(batch) for batch in packed])
        if len(payload) > MAX_FRAME_BYTES:
            raise InvalidRequestError(f"{sum(rows.values()):,} tokens are too many for a step. Lower --batch-size.")
        return payload


def check_cluster_can_train(client: AdminClient, base: BaseModel, modules: tuple[str, ...], wait: float) -> None:
    """Begin the smallest job and end it, so that a refusal does not come only after a large file is tokenized."""
    job = RemoteJob(client, base, TrainingSpec(rank=1, alpha=1, micro_batch_tokens=1))
    job.begin(wait)
    known = job.adapted_modules() if modules else []
    job.end()
    if unknown := [name for name in modules if name not in known]:
        raise InvalidRequestError(f"--modules has {unknown[0]!r}, and {base.id} has only {', '.join(known)}.")
