"""Whose fault it is when a step fails or does not come back."""

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.serving.pipeline import Pipeline
from shardctl.broker.core.serving.stage import Stage
from shardctl.broker.core.workers.worker import Worker


def blame(cluster: ClusterState, failed: Pipeline, worker: Worker, reason: str, now: float) -> None:
    """Take a worker out of use. Other models on it fail over too, but their requests are not suspected."""
    for pipeline in cluster.pipelines.values():
        if pipeline is not failed and any(rank.worker is worker for rank in pipeline.ranks):
            pipeline.mark_bystander()
    cluster.registry.blame(worker, reason, now)


def blame_overdue_workers(cluster: ClusterState, now: float) -> None:
    """Blame the workers that are late with the steps of all their models, for the step that they began first.

    A worker runs its models' steps in turn, so being late with one may only mean that it is busy with another.
    """
    late: dict[Stage, Pipeline] = {}
    on_time: set[Worker] = set()
    for pipeline in cluster.pipelines.values():
        for stage in pipeline.stages:
            if now > pipeline.deadline(stage):
                late[stage] = pipeline
            elif stage.queue:
                on_time.update(rank.worker for rank in stage.ranks)
    for stage in sorted(late, key=lambda stage: (not stage.queue, stage.busy_since)):
        pipeline = late[stage]
        if pipeline.lost_stage or any(rank.worker in on_time for rank in stage.ranks):
            continue
        for rank in stage.ranks:  # ranks that were only waiting for another attach again at once
            blame(cluster, pipeline, rank.worker, f"spent {now - stage.busy_since:.0f} s on one step", now)
