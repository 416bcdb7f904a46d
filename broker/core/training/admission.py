"""Which pipeline of a model can take a training job, or why none can."""

from collections import Counter

from shardctl.broker.core.cluster import ClusterState, memory_taken
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.stage import HIDDEN_VALUE_BYTES, StageRank
from shardctl.broker.core.training.passes import most_in_flight
from shardctl.broker.core.workers.worker import Worker
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import CapacityError, InvalidRequestError, JobInterruptedError, ShardctlError
from shardctl.shared.models.training import TRAINING, TrainingSpec, check_trainable, training_bytes
from shardctl.shared.protocol.codec import MAX_FRAME_BYTES


def choose_pipeline(cluster: ClusterState, deployment: Deployment, spec: TrainingSpec) -> Pipeline:
    """The one with the most stages, which all work at once. Without any, raise what stands in that one's way."""
    name = deployment.name
    if deployment.closed_by:
        raise deployment.closed_by.error()
    if deployment.options.adapter:
        raise InvalidRequestError(f"{name} is served with an adapter. Train on its base model, served without one.")
    if deployment.model:
        check_trainable(deployment.model)
    ready = [pipeline for pipeline in deployment.pipelines if pipeline.is_ready and not pipeline.is_draining]
    if not ready:
        raise JobInterruptedError(f"{name} is not ready.")
    ready.sort(key=lambda pipeline: (-len(pipeline.stages), pipeline.planned_seconds))
    taken = memory_taken(cluster.pipelines.values())
    obstacles = []
    for pipeline in ready:
        obstacle = _inability(pipeline, spec) or _shortage(pipeline, spec, taken)
        if obstacle is None:
            return pipeline
        obstacles.append(obstacle)
    raise obstacles[0]


def needed_bytes(pipeline: Pipeline, rank: StageRank, spec: TrainingSpec) -> int:
    return training_bytes(rank.spec, spec, most_in_flight(len(pipeline.stages)))


def _inability(pipeline: Pipeline, spec: TrainingSpec) -> ShardctlError | None:
    name = pipeline.model_name
    model = pipeline.model
    if len(pipeline.ranks) > len(pipeline.stages):
        return InvalidRequestError(f"{name} is served with tensor parallelism. To train, use --tensor-parallel 1.")
    for rank in pipeline.ranks:
        capabilities = rank.worker.capabilities
        if TRAINING not in capabilities.support.blocks:
            return InvalidRequestError(
                f"Worker {capabilities.name!r} holds layers of {name}, and its engine, {capabilities.engine}, cannot "
                "train. Drain it, or start it with another --engine."
            )
    if spec.micro_batch_tokens > model.context:
        return InvalidRequestError(
            f"Examples of {spec.micro_batch_tokens:,} tokens are past the context of {name}, {model.context:,}."
        )
    most = MAX_FRAME_BYTES // (model.architecture.hidden * HIDDEN_VALUE_BYTES)
    if len(pipeline.stages) > 1 and spec.micro_batch_tokens > most:
        return InvalidRequestError(
            f"At most {most:,} tokens of {name} pass between two stages at once. Use --max-length {most}."
        )
    return None


def _shortage(pipeline: Pipeline, spec: TrainingSpec, taken: Counter[Worker]) -> CapacityError | None:
    for rank in pipeline.ranks:
        needed = needed_bytes(pipeline, rank, spec)
        memory = rank.worker.capabilities.memory_bytes
        free = memory - taken[rank.worker]
        if needed > free:
            return CapacityError(
                f"Training layers {rank.spec.start}-{rank.spec.end - 1} at rank {spec.rank}, on "
                f"{spec.micro_batch_tokens:,} tokens at a time, needs {format_bytes(needed)} on worker "
                f"{rank.worker.name!r}, which has {format_bytes(max(free, 0))} of {format_bytes(memory)} free. Use a "
                "lower --max-length or --rank, or serve the model with a smaller --context or more --stages."
            )
    return None
