"""Whose fault it is when a step fails or does not come back."""

from shardctl.broker.core.cluster import Cluster
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.workers.registry import Worker


def blame(cluster: Cluster, culprit: Pipeline, worker: Worker, trouble: str, now: float) -> None:
    """Other models on the worker fail over too, but their requests are not under suspicion."""
    for pipeline in cluster.pipelines.values():
        pipeline.is_bystander |= pipeline is not culprit and any(rank.worker is worker for rank in pipeline.ranks)
    cluster.registry.blame(worker, trouble, now)


def blame_the_overdue(cluster: Cluster, now: float) -> None:
    """A worker runs the steps of all models in turn. It is late only if it is with all, and stuck in the oldest."""
    stages = [(pipeline, stage) for pipeline in cluster.pipelines.values() for stage in pipeline.stages]
    late = {stage: pipeline for pipeline, stage in stages if now > pipeline.deadline(stage)}
    in_time = {rank.worker for _, stage in stages if stage.queue and stage not in late for rank in stage.ranks}
    for stage in sorted(late, key=lambda stage: (not stage.queue, stage.busy_since)):
        is_first_loss = not any(each.loss for each in late[stage].stages)
        if is_first_loss and in_time.isdisjoint(rank.worker for rank in stage.ranks):
            for rank in stage.ranks:  # those that were only waiting for another are back at once
                blame(cluster, late[stage], rank.worker, f"spent {now - stage.busy_since:.0f} s on one step", now)
