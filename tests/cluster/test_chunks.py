import sys

from shardctl import Client
from shardctl.broker.core.planning.plan import Machine
from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.codec import MAX_FRAME_BYTES
from shardctl.worker.engines import ENGINES, support_of
from tests.cluster.in_process import broker_thread
from tests.exhaustive import exhaustive
from tests.models import TINY, llama_shaped
from tests.processes import READY_SECONDS

PROMPT = [(index * 37) % 256 for index in range(200)]
WITH_SMALL_PINGS = """
import runpy
from shardctl.worker.core import link_meter
link_meter._SIZES = (0, 1000)
runpy.run_module("shardctl", run_name="__main__")
"""


def steps_so_far(client):
    return client.status()["workers"][0]["steps"]


def test_the_size_of_prefill_chunks_changes_no_bit(processes):
    processes.worker("a")
    processes.worker("b")
    answers, steps = [], []
    for chunk in (1, 7, 32, 256):
        with (
            broker_thread(processes.port, TINY, min_workers=2, chunk_tokens=chunk),
            Client(processes.address) as client,
        ):
            client.wait_ready(READY_SECONDS)
            reply = client.generate(PROMPT, max_tokens=20, seed=3, temperature=1, ignore_eos=True)
            answers.append((reply.tokens, reply.logprobs))
            steps.append(steps_so_far(client))
    assert all(answer == answers[0] for answer in answers)
    assert steps == sorted(set(steps), reverse=True), "each size should have taken fewer steps than the last"


@exhaustive
def test_a_prompt_whose_activations_pass_the_frame_limit_goes_in_chunks(processes, monkeypatch):
    limit = 16_000
    assert len(PROMPT) * 64 * 4 > 3 * limit
    monkeypatch.setattr("shardctl.broker.sockets.MAX_FRAME_BYTES", limit)
    for name in "ab":
        processes.worker(name, program=[sys.executable, "-c", WITH_SMALL_PINGS])
    with broker_thread(processes.port, TINY, min_workers=2), Client(processes.address) as client:
        client.wait_ready(READY_SECONDS)
        assert len(client.generate(PROMPT, max_tokens=4, ignore_eos=True).tokens) == 4
        assert client.status()["totals"]["failovers"] == 0


def test_the_largest_step_of_the_widest_model_fits_a_frame():
    model = Model(Source("m", "v"), llama_shaped(2, 32_768, 256, 8, 128, 65_536, 1000, 4096), "bf16", 4096, 8192)
    for engine in ENGINES:
        shard = Machine("a", 0, limits=support_of(engine).limits).shard(model, 0, 1)
        assert shard.limits.step_tokens * 32_768 * 4 <= MAX_FRAME_BYTES
