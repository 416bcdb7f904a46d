"""Training jobs in the simulator."""

import math
from random import Random

import msgspec
import pytest

from shardctl.broker.core.training.passes import most_in_flight
from shardctl.shared.errors import CapacityError, InvalidRequestError, JobInterruptedError, OverloadedError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec, training_bytes
from shardctl.shared.protocol import training as t
from tests.broker.core.operating import empty_cluster, load, states
from tests.simulator.directed import complete, generate, ready, start
from tests.simulator.model import LAYERS, POISON, memory_to_share, toy_model
from tests.simulator.training import Job, batches_of, expected_losses, micro_batch

BEGIN = t.Begin(None, TrainingSpec(rank=1, alpha=1.0, micro_batch_tokens=4))


def roomy(workers, **keywords):
    return ready(workers, spare_bytes=10**10, **keywords)


def begun(cluster):
    job = Job(cluster)
    job.call(BEGIN)
    return job


def open_trainers(cluster):
    return [
        each for worker in cluster.workers.values() if worker.is_alive for each in worker.trainers if not each.is_closed
    ]


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_every_split_learns_the_same_with_accumulation_and_clipping(workers):
    job = begun(roomy(workers))
    before = job.call(t.Validate(), msgspec.msgpack.encode(batches_of(0))).loss
    assert [before, *map(job.step, range(12))] == pytest.approx([before, *expected_losses(12)])
    assert before == pytest.approx(expected_losses(1)[0])


def test_all_stages_work_at_once():
    def seconds_for_a_step(workers):
        cluster = roomy(workers)
        job, began = begun(cluster), cluster.clock.now
        job.step(0, batches_of(0, count=32))
        return cluster.clock.now - began

    assert seconds_for_a_step(1) / seconds_for_a_step(3) > 2.5


def test_a_loss_that_is_not_finite_changes_nothing():
    job = begun(roomy(2))
    assert math.isnan(job.step(0, [*batches_of(0), micro_batch([POISON] * 4, [1] * 4)]))
    assert [job.step(0), job.step(1)] == pytest.approx(expected_losses(2))


def test_a_job_has_its_on_demand_model_placed_and_keeps_it_from_others_and_from_being_replaced():
    cluster = empty_cluster(capacity_wait=1)
    model_bytes = memory_to_share(cluster.model, 1)
    job_bytes = training_bytes(ShardSpec(cluster.model, 0, LAYERS), BEGIN.spec, most_in_flight(1))
    cluster.start_worker(memory_bytes=model_bytes + max(job_bytes, model_bytes // 7) + 1000)
    load(cluster, "a", on_demand=True, keep_alive=0)
    load(cluster, "small", on_demand=True)
    complete(cluster, generate(cluster.clients[0], 3, model="small"))
    job = Job(cluster)
    with pytest.raises(JobInterruptedError, match="not ready"):
        job.call(BEGIN)
    cluster.run_for(1)
    assert states(cluster) == {"a": "ready", "small": "ready"}
    job.call(BEGIN)
    assert states(cluster) == {"a": "ready", "small": "idle"}

    cluster.run_for(6)
    refused = generate(cluster.clients[0], 3, model="small")
    cluster.finish(refused)
    assert isinstance(refused.error, CapacityError)
    with pytest.raises(OverloadedError, match="being trained"):
        load(cluster, "a", draft="off")
    assert [job.step(0)] == pytest.approx(expected_losses(1))
    job.call(t.End())
    cluster.run_for(1)
    assert states(cluster)["a"] == "idle"


def test_chat_goes_on_beside_a_job():
    cluster = roomy(2)
    job = begun(cluster)
    answer = generate(cluster.start_client(), 10)
    job.start_step(0, batches_of(0, count=64))
    complete(cluster, answer)
    assert cluster.pipeline.is_training and math.isfinite(job.result().loss)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_is_lost_at_any_moment_a_job_goes_on_from_its_checkpoint_on_another_split(seed):
    random = Random(seed)
    cluster = roomy(3)
    job = begun(cluster)
    losses = [job.step(0), job.step(1)]
    checkpoint = job.save()
    job.start_step(2)
    cluster.run_for(random.uniform(0, 0.1))
    if seed % 3:
        random.choice(cluster.stages).kill()
        with pytest.raises(JobInterruptedError, match="Worker"):
            job.result()
        with pytest.raises(JobInterruptedError):
            job.step(2)
    else:
        cluster.broker.kill()
        cluster.start_broker()
        job = Job(cluster)
        with pytest.raises(JobInterruptedError):
            job.step(2)
    cluster.run_until(lambda: cluster.pipeline and cluster.pipeline.is_ready)
    assert not open_trainers(cluster)
    job.call(BEGIN)
    job.restore(checkpoint)
    assert [*losses, job.step(2), job.step(3)] == pytest.approx(expected_losses(4))


def test_a_worker_that_hangs_in_a_pass_is_given_up():
    cluster = roomy(2)
    job = begun(cluster)
    cluster.stages[1].extra_step_seconds = lambda: 1000.0
    job.start_step(0)
    with pytest.raises(JobInterruptedError, match="on one pass of training"):
        job.result(within=200)


def test_a_job_ends_with_its_client_and_leaves_its_curve():
    cluster = roomy(2)
    job = begun(cluster)
    used_in_training = cluster.status().workers[0].used_bytes
    progress = t.TrainingProgress(1, 10, 5.0, ((1, 2.5),))
    job.call(t.Report(progress))
    assert cluster.status().models[0].training == t.TrainingStatus(True, progress)
    with pytest.raises(OverloadedError, match="being trained already"):
        begun(cluster)
    job.start_step(0)
    job.client.kill()
    cluster.run_for(2)
    assert cluster.status().models[0].training == t.TrainingStatus(False, progress)
    assert cluster.status().workers[0].used_bytes < used_in_training
    assert not open_trainers(cluster) and not cluster.pipeline.is_training
    assert begun(cluster).step(0) == pytest.approx(expected_losses(1)[0])


def test_a_job_that_does_not_fit_is_refused_with_the_numbers():
    cluster = start(0)
    cluster.start_worker(memory_bytes=ShardSpec(toy_model(1024, 4096), 0, LAYERS).memory_bytes + 1000)
    cluster.run_until(lambda: cluster.pipeline and cluster.pipeline.is_ready)
    with pytest.raises(CapacityError, match=r"layers 0-5 at rank 1, .* needs \d.*B on worker 'w0', which has 1\.00 kB"):
        begun(cluster)


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ([], "no micro-batches"),
        ([micro_batch([1] * 5, [1] * 5)], "1 to 4 tokens"),
        ([micro_batch([1] * 4, [1] * 3)], "a token and a target"),
        ([micro_batch([1] * 4, [t.NO_TARGET] * 4)], "one token to predict"),
        ("text", "malformed"),
    ],
)
def test_a_bad_call_is_refused_and_the_job_goes_on(batches, cause):
    job = begun(roomy(1))
    with pytest.raises(InvalidRequestError, match=cause):
        job.step(0, batches)
    assert job.step(0) == pytest.approx(expected_losses(1)[0])
