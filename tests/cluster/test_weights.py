"""Workers with caches of their own, and where each gets its weights from."""

import shutil
import sys

import pytest
import zmq

from shardctl import Client
from shardctl.shared.checkpoint.sources import pin
from shardctl.shared.models.spec import Source
from shardctl.shared.net.address import Address
from shardctl.shared.net.keys import Key
from shardctl.shared.net.transport import Dialer, send
from shardctl.shared.protocol.codec import decode_for_worker
from shardctl.shared.protocol.messages import Fetch, Fetched
from tests.checkpoints import read_tensors
from tests.cluster.streams import wait_for_stages
from tests.exhaustive import exhaustive
from tests.gguf_files import write_gguf
from tests.gguf_pairs import write_pair
from tests.hub import GATED, OPEN, STALLING, TOKEN, Hub
from tests.mixed import with_data
from tests.models import REFERENCE, TINY, tiny_case
from tests.pictures import picture_case
from tests.processes import share_kernels, wait_until

# The program of a worker that finds nothing at a model's path, as on another machine.
ELSEWHERE = [
    sys.executable,
    "-c",
    "from shardctl.shared.checkpoint.folder import FolderRepository as Folder, Source; real = Folder.__init__; "
    "Folder.__init__ = lambda self, s: real(self, Source('/absent' + s.location, s.version, True)); "
    "from shardctl.cli import main; main()",
]


def machine(processes, name, hub=None):
    """The environment of a machine that has no weights. Only compiled kernels are shared."""
    home = processes.folder / f"machine-{name}"
    if not home.exists():
        share_kernels(home)
    return (hub.env if hub else {}) | {"SHARDCTL_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}


def assert_answers(client, stages, family="llama"):
    wait_for_stages(client, stages)
    case = tiny_case(family)
    scores = client.score(case["prompt_ids"] + case["tokens"])
    assert scores[-len(case["tokens"]) :] == pytest.approx(case["logprobs"], abs=0.05)


@exhaustive
def test_three_workers_fetch_about_one_model_and_nothing_after_a_restart(processes, tmp_path):
    tied = REFERENCE / "tiny" / "qwen2"
    model, embedding = (
        (tied / "model.safetensors").stat().st_size,
        len(read_tensors(tied)["model.embed_tokens.weight"][2]),
    )

    def serve(hub, **offline):
        started = [
            processes.broker(
                "--model", OPEN, "--min-workers", 3, "--stages", 3, env=machine(processes, "broker", hub) | offline
            )
        ]
        started += [processes.worker(name, env=machine(processes, name, hub) | offline) for name in "abc"]
        with Client(processes.address) as client:
            assert_answers(client, 3, "qwen2")
        for process in started:
            process.kill()
            process.wait()

    with Hub(tmp_path / "huggingface", tied) as hub:
        serve(hub)
        assert model <= sum(hub.sent) <= 1.1 * model + embedding
        hub.sent.clear()
        serve(hub)
        assert hub.sent == []
    serve(hub, HF_HUB_OFFLINE="1")


@exhaustive
def test_a_folder_that_only_the_broker_has(processes, tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model")
    key = processes.keys()["cluster"]
    processes.broker("--model", folder, "--min-workers", 2, "--stages", 2, "--require-key")
    for name in "ab":
        processes.worker(name, "--key", key, program=ELSEWHERE, env=machine(processes, name))
    with Client(processes.address, key) as client:
        assert_answers(client, 2)
    fetched = [len(list(tmp_path.glob(f"machine-{name}/cache/weights/*/tensors/*.bin"))) for name in "ab"]
    assert sum(fetched) == len(read_tensors(folder))


@exhaustive
@pytest.mark.parametrize("is_gguf", [False, True])
def test_a_tower_that_only_the_broker_has(processes, tmp_path, is_gguf):
    case = picture_case("qwen3_5")
    processes.broker("--model", write_pair(tmp_path, "qwen3_5") if is_gguf else case.folder, "--dtype", "f32")
    processes.worker("a", program=ELSEWHERE, env=machine(processes, "a"))
    with Client(processes.address) as client:
        wait_for_stages(client, 1)
        chat = with_data(case.messages, case.pictures)
        assert client.generate(chat, temperature=0, max_tokens=len(case.tokens), ignore_eos=True).tokens == case.tokens
    assert any("visual" in path.name for path in tmp_path.glob("machine-a/cache/weights/*/tensors/*.bin"))


def test_workers_without_internet_or_a_token_are_served_by_the_broker(processes, tmp_path):
    with Hub(tmp_path / "huggingface") as hub, Client(processes.address) as client:
        processes.broker(
            "--model",
            GATED,
            "--min-workers",
            2,
            "--stages",
            2,
            env=machine(processes, "broker", hub) | {"HF_TOKEN": TOKEN},
        )
        processes.worker("offline", env=machine(processes, "a", hub) | {"HF_HUB_OFFLINE": "1"})
        processes.worker("tokenless", env=machine(processes, "b", hub))
        assert_answers(client, 2)


def test_a_split_gguf_on_the_hub_is_fetched_once_and_answers_to_every_spelling(processes, tmp_path):
    """One worker asks the Hub for its layers, and the other asks the broker."""
    write_gguf(tmp_path / "repository" / "F32" / "tiny-F32.gguf", split_max_tensors=15)
    size = sum(file.stat().st_size for file in tmp_path.rglob("*.gguf"))
    write_gguf(tmp_path / "repository" / "tiny-BF16.gguf", "qwen2")
    with Hub(tmp_path / "huggingface", tmp_path / "repository") as hub, Client(processes.address) as client:
        options = ("--model", f"hf.co/{OPEN}:f32", "--min-workers", 2, "--stages", 2)
        processes.broker(*options, env=machine(processes, "broker", hub))
        processes.worker("online", env=machine(processes, "a", hub))
        processes.worker("offline", env=machine(processes, "b", hub) | {"HF_HUB_OFFLINE": "1"})
        assert_answers(client, 2)
        assert 0.99 * size < sum(hub.sent) < 1.1 * size
        for name in (f"{OPEN}:F32", f"{OPEN}:f32", f"https://huggingface.co/{OPEN}:F32"):
            assert len(client.score([1, 2, 3], model=name)) == len(client.score([1, 2, 3]))


@exhaustive
def test_a_pulled_model_serves_a_cluster_that_is_wholly_offline(processes, tmp_path):
    with Hub(tmp_path / "huggingface") as hub:
        pulled = processes.run("pull", OPEN, env=machine(processes, "broker", hub))
    assert (pulled.returncode, f"{OPEN} at {hub.commit[:12]} is on this machine" in pulled.stderr) == (0, True)
    processes.broker("--model", OPEN, env=machine(processes, "broker", hub) | {"HF_HUB_OFFLINE": "1"})
    processes.worker("a", env=machine(processes, "a", hub))
    with Client(processes.address) as client:
        assert_answers(client, 1)


@exhaustive
def test_status_shows_a_download_that_began_without_a_request(processes, tmp_path):
    with Hub(tmp_path / "huggingface") as hub, Client(processes.address) as client:
        processes.broker("--model", STALLING, env=hub.env)
        processes.worker("a", env=machine(processes, "a", hub))
        wait_until(hub.has_stalled.is_set)
        total = sum(len(content) for *_, content in read_tensors(TINY).values())
        progress = {"phase": "downloading", "done": 0, "total": total}
        wait_until(lambda: client.status()["models"][0]["shards"][0]["progress"] == progress)


def test_the_broker_gives_out_nothing_but_tensors_of_its_models_and_only_to_workers(processes, tmp_path):
    folder, keys = shutil.copytree(TINY, tmp_path / "model"), processes.keys()
    source = pin(str(folder))
    processes.broker("--model", folder, "--require-key")
    with Client(processes.address, keys["client"], connect_timeout=60) as client:
        wait_until(lambda: client.status()["models"][0]["state"] == "waiting")

    def ask(role, *request):
        dialer = Dialer(Address.parse(processes.address), Key.parse(keys[role]))
        socket = dialer.open(zmq.DEALER)
        socket.connect(dialer.address.endpoint)
        send(socket, Fetch("id", *request))
        assert socket.poll(30_000)
        header, *payloads = socket.recv_multipart()
        dialer.close()
        answer = decode_for_worker(header)
        return payloads[0] if isinstance(answer, Fetched) else answer.failure.message

    weights = (folder / "model.safetensors").read_bytes()
    assert ask("cluster", source, "model.safetensors", 9000, 9100) == weights[9000:9100]
    assert "client key" in ask("client", source, "model.safetensors", 9000, 9100)
    assert "no tensor" in ask("cluster", source, "../home/state/keys.json", 0, 100)
    assert "does not serve" in ask("cluster", Source(TINY, source.version, True), "model.safetensors", 9000, 9100)
    (folder / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    assert "have changed" in ask("cluster", source, "model.safetensors", 9000, 9100)
