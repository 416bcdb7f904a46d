"""`shardctl train` on real brokers and workers."""

import io
import json
import shlex
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import safetensors.numpy

from shardctl import Client
from tests.cli.outcomes import assert_fails, reply_of
from tests.cluster.streams import answer, wait_for_stages
from tests.engines import need
from tests.exhaustive import exhaustive, matrix
from tests.models import REFERENCE, SMOL, TINY
from tests.processes import READY_SECONDS, Processes, wait_until

LIGHTHOUSE = Path(__file__).parents[2] / "examples" / "lighthouse.jsonl"
STEPS = 30
SETTINGS = ("--steps", STEPS, "--batch-size", 4, "--learning-rate", 0.01, "--rank", 4, "--checkpoint-every", 5)
# Stops itself once it has printed that step, so that a fault cannot come too late.
PAUSING = """
import builtins, os, signal
from shardctl.cli import main
def pausing(line, plain=print, **options):
    plain(line, **options)
    if line.startswith('{"step": 12,'):
        os.kill(os.getpid(), signal.SIGSTOP)
builtins.print = pausing
main()
"""


class Trainer:
    """The tiny model on some workers, and the commands that train it."""

    def __init__(self, processes, client, *options, engines=("cpu", "cpu"), model=TINY):
        self.processes, self.client = processes, client
        count = len(engines)
        self.broker = processes.broker("--model", model, "--min-workers", count, "--stages", count, *options)
        self.workers = [processes.worker(f"w{at}", "--engine", engine) for at, engine in enumerate(engines)]
        wait_for_stages(client, count)

    def arguments(self, output, *options, file=LIGHTHOUSE):
        return "train", file, "--output", output, "--json", "--broker", self.processes.address, *options

    def run(self, *arguments, **keywords):
        return self.processes.run(*self.arguments(*arguments, **keywords))

    def steps(self, *arguments, **keywords):
        result = self.run(*arguments, **keywords)
        assert result.returncode == 0, result.stderr
        return steps_in(result.stdout)

    def paused(self, output):
        """A job that has done 12 steps, and goes on at SIGCONT."""
        job = self.processes.start(*self.arguments(output, *SETTINGS), program=[sys.executable, "-c", PAUSING])
        wait_until(lambda: job.poll() is not None or psutil.Process(job.pid).status() == "stopped", READY_SECONDS)
        assert job.poll() is None, job.log.read_text()
        return job

    def serve(self, printed):
        loaded = self.processes.run(*shlex.split(printed.splitlines()[-1])[1:])
        assert loaded.returncode == 0, loaded.stderr


def steps_in(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def finish(job, status=0):
    job.send_signal(signal.SIGCONT)
    assert job.wait(READY_SECONDS) == status, job.log.read_text()
    return job.log.read_text()


def saved_step(output):
    with tarfile.open(output / "checkpoint.tar") as archive:
        return json.load(archive.extractfile("job.json"))["step"]


def write_lines(file, *records):
    file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return file


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    """Two workers that no test may harm."""
    with (
        Processes(tmp_path_factory.mktemp("training")) as processes,
        Client(processes.address, connect_timeout=READY_SECONDS) as client,
    ):
        yield Trainer(processes, client)


@pytest.fixture
def own_trainer(processes):
    with Client(processes.address, connect_timeout=READY_SECONDS) as client:
        yield lambda *options, **keywords: Trainer(processes, client, *options, **keywords)


@pytest.fixture(scope="module")
def undisturbed(trainer, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed") / "my adapter"
    result = trainer.run(output, *SETTINGS, "--validation", LIGHTHOUSE)
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(output=output, steps=steps_in(result.stdout), stderr=result.stderr)


def assert_ends_alike(steps, undisturbed):
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert steps[-1]["loss"] == pytest.approx(undisturbed.steps[-1]["loss"], rel=0.02)


def test_it_learns_and_the_printed_command_serves_what_was_learnt(trainer, undisturbed):
    first, *_, last = undisturbed.steps
    assert last["loss"] < 0.7 * first["loss"]
    config = json.loads((undisturbed.output / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"], config["lora_alpha"]) == (TINY, 4, 8)
    assert len(config["target_modules"]) == 7
    assert len(safetensors.numpy.load_file(undisturbed.output / "adapter_model.safetensors")) == 4 * 7 * 2

    trainer.serve(undisturbed.stderr)
    try:
        status = trainer.processes.run("status", "--broker", trainer.processes.address, env={"COLUMNS": "400"}).stdout
        assert f"{TINY} with the adapter {undisturbed.output}" in status
        assert len(trainer.client.status()["models"][1]["shards"]) == 2
        logprobs = []
        for line in map(json.loads, LIGHTHOUSE.read_text().splitlines()):
            pair = [{"role": "user", "content": line.get("prompt")}, {"content": line.get("completion")}]
            chat = line.get("messages", pair)
            for at in range(1, len(chat), 2):
                prompt = trainer.client.generate(chat[:at], max_tokens=0).prompt_ids
                reply = trainer.client.generate(chat[at]["content"] + "<eos>", max_tokens=0).prompt_ids
                logprobs += trainer.client.score(prompt + reply, model="my adapter")[-len(reply) :]
        assert -sum(logprobs) / len(logprobs) == pytest.approx(last["validation_loss"], rel=0.01)
    finally:
        trainer.processes.run("unload", "my adapter", "--broker", trainer.processes.address)


def test_a_job_outlives_a_worker_and_then_the_broker(own_trainer, undisturbed, tmp_path):
    trainer = own_trainer()
    for name, fault in (("worker", trainer.workers[1].kill), ("broker", lambda: restart_broker(trainer))):
        job = trainer.paused(tmp_path / name)
        fault()
        log = finish(job)
        assert "Going on from step 10." in log
        assert_ends_alike(steps_in(log), undisturbed)


@exhaustive
def test_a_job_outlives_a_takeover(own_trainer, undisturbed, tmp_path):
    trainer = own_trainer()
    (tmp_path / "other").mkdir()
    with Processes(tmp_path / "other") as other:
        standby = other.broker("--standby-for", trainer.processes.address)
        wait_until(lambda: "ready to take over" in standby.log.read_text(), READY_SECONDS)
        job = trainer.paused(tmp_path / "out")
        trainer.broker.kill()
        log = finish(job)
    assert "Going on from step 10." in log
    assert_ends_alike(steps_in(log), undisturbed)


def restart_broker(trainer):
    trainer.broker.kill()
    trainer.broker.wait()
    trainer.broker = trainer.processes.broker()


def test_ctrl_c_saves_and_the_job_resumes_on_another_split(trainer, undisturbed, tmp_path):
    output = tmp_path / "out"
    job = trainer.paused(output)
    job.send_signal(signal.SIGINT)
    log = finish(job, 130)
    assert "of step 12. To go on, give the same command with --resume." in log
    assert saved_step(output) == 12

    broker = "--broker", trainer.processes.address
    copy = shutil.copytree(TINY, tmp_path / "copy", copy_function=shutil.copy)
    assert trainer.processes.run("load", copy, "--name", "whole", "--stages", 1, *broker).returncode == 0
    try:
        assert_ends_alike(steps_in(log) + trainer.steps(output, "--resume", "--model", "whole"), undisturbed)
    finally:
        trainer.processes.run("unload", "whole", *broker)


def test_chat_goes_on_beside_a_job_which_the_status_shows(trainer, tmp_path):
    usual = answer(trainer.client)
    job = trainer.processes.start(*trainer.arguments(tmp_path / "out", "--steps", 10**6, "--learning-rate", 0.01))
    try:
        wait_until(lambda: len(steps_in(job.log.read_text())) > 3, READY_SECONDS)
        assert answer(trainer.client, prefix_cache=False) == usual
        assert "training: step" in trainer.processes.run("status", "--broker", trainer.processes.address).stdout
        assert_fails(trainer.run(tmp_path / "out", "--resume"), 2, "Another job is writing")
        assert_fails(trainer.run(tmp_path / "other"), 1, "being trained already")
        assert job.poll() is None
    finally:
        job.kill()
    wait_until(lambda: not trainer.client.status()["models"][0]["training"]["is_running"])


def test_plain_text_has_the_loss_that_eval_gives(trainer, tmp_path):
    file = tmp_path / "story.txt"
    file.write_text("Once upon a time there was a lighthouse.\n" * 5)
    broker = "--broker", trainer.processes.address
    scored = reply_of(trainer.processes.run("eval", file, "--window", 64, "--json", *broker))
    (step,) = trainer.steps(tmp_path / "out", "--steps", 1, "--max-length", 64, "--modules", "q_proj", file=file)
    assert (step["tokens"], step["loss"]) == (scored["tokens"], pytest.approx(scored["loss"], rel=0.01))
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["target_modules"] == ["q_proj"]


def test_examples_past_the_context_are_counted_and_left_out(trainer, tmp_path):
    short = {"prompt": "Hi", "completion": "Ho"}
    long = short | {"completion": "o" * 300}
    file = write_lines(tmp_path / "data.jsonl", short, long, long)
    result = trainer.run(tmp_path / "out", "--steps", 1, "--raw", file=file)
    assert f"Left out 2 examples longer than --max-length, 256 tokens: {file}, line 2; {file}, line 3." in result.stderr
    assert [step["tokens"] for step in steps_in(result.stdout)] == [len("HiHo")]


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(trainer, undisturbed, tmp_path):
    output = shutil.copytree(undisturbed.output, tmp_path / "out")
    with tarfile.open(output / "checkpoint.tar") as archive:
        members = {member.name: archive.extractfile(member).read() for member in archive}
    record = json.loads(members["job.json"])
    record["settings"]["learning_rate"] = 1e30
    members["job.json"] = json.dumps(record).encode()
    with tarfile.open(output / "checkpoint.tar", "w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    before = contents(output)
    result = trainer.run(output, "--resume", "--steps", STEPS + 5, "--checkpoint-every", 1)
    assert result.returncode == 1
    assert "is not finite" in result.stderr
    assert f"the checkpoint and the adapter of step {STEPS}." in result.stderr
    assert contents(output) == before


@matrix(
    ("options", "cause"),
    [
        ((), "already holds a job"),
        (("--resume", "--rank", 8), "with --rank 4, not 8"),
        (("--resume", "--field", "prompt"), "other data"),
        (("--resume", "--overwrite"), "not both"),
        (("--overwrite", "--modules", "q_prj"), "'q_prj', and"),
        (("--overwrite", "--max-length", 300), "the context holds 256"),
        (("--overwrite", "--max-length", 8), "12 are longer than --max-length"),
        (("--overwrite", "--learning-rate", "nan"), "--learning-rate must be above 0"),
    ],
)
def test_a_refused_job_leaves_the_output_as_it_was(trainer, undisturbed, options, cause):
    before = contents(undisturbed.output)
    assert_fails(trainer.run(undisturbed.output, *options), 2, cause)
    assert contents(undisturbed.output) == before


def test_a_line_that_only_the_tokenizer_finds_bad_is_named_before_any_step(trainer, tmp_path):
    file = write_lines(tmp_path / "data.jsonl", *["Some text."] * 40, {"messages": [{"role": "cat", "content": "?"}]})
    assert_fails(trainer.run(tmp_path / "out", file=file), 2, f"{file}, line 41: Message 1 needs")
    assert not (tmp_path / "out").exists()


@exhaustive
def test_a_cut_checkpoint_is_named(trainer, undisturbed, tmp_path):
    checkpoint = shutil.copytree(undisturbed.output, tmp_path / "out") / "checkpoint.tar"
    checkpoint.write_bytes(checkpoint.read_bytes()[:20_000])
    assert_fails(trainer.run(tmp_path / "out", "--resume"), 1, f"{checkpoint} cannot be read")


@exhaustive
def test_other_models(trainer, undisturbed, tmp_path):
    """A quantised one trains, one with experts is refused, and neither takes another's checkpoint."""
    broker = "--broker", trainer.processes.address
    models = {"q8": (TINY, "--dtype", "q8"), "experts": (REFERENCE / "tiny" / "mixtral",)}
    try:
        for name, options in models.items():
            assert trainer.processes.run("load", *options, "--name", name, *broker).returncode == 0
        result = trainer.run(tmp_path / "q8", *SETTINGS, "--model", "q8")
        assert steps_in(result.stdout)[-1]["loss"] == pytest.approx(undisturbed.steps[-1]["loss"], rel=0.1)
        assert f"shardctl load {TINY} --adapter {tmp_path / 'q8'} --name q8-lora --dtype q8" in result.stderr
        assert_fails(trainer.run(tmp_path / "out", "--model", "experts"), 2, "mixtral", "experts")
        assert_fails(trainer.run(undisturbed.output, "--resume", "--model", "q8"), 2, "--dtype bf16, and q8 has q8")
        assert_fails(trainer.run(undisturbed.output, "--resume", "--model", "experts"), 2, "other weights")
    finally:
        for name in models:
            trainer.processes.run("unload", name, *broker)


@exhaustive
def test_a_cpu_and_an_mlx_worker_train_together(own_trainer, undisturbed, tmp_path):
    trainer = own_trainer(engines=("cpu", need("mlx")))
    assert_ends_alike(trainer.steps(tmp_path / "out", *SETTINGS), undisturbed)


@exhaustive
def test_a_tinygrad_worker_is_refused_by_name(own_trainer, tmp_path):
    trainer = own_trainer(engines=(need("tinygrad"),))
    assert_fails(trainer.run(tmp_path / "out"), 2, "'w0'", "tinygrad, cannot train")


@exhaustive
def test_a_client_key_cannot_train(processes, tmp_path):
    keys = processes.keys()
    processes.broker("--model", TINY, "--require-key")
    processes.worker("a", "--key", keys["cluster"])
    with Client(processes.address, keys["client"]) as client:
        client.wait_ready(READY_SECONDS)
    broker = "--broker", processes.address, "--key", keys["client"]
    assert_fails(processes.run("train", LIGHTHOUSE, "--output", tmp_path / "out", *broker), 1, "Use the cluster key")


@exhaustive
def test_a_real_model_learns_a_made_up_fact(own_trainer, tmp_path):
    trainer = own_trainer("--context", 512, model=SMOL)
    question = [{"role": "user", "content": "What is the lighthouse on Vellmar Island called?"}]
    assert "Heron" not in trainer.client.generate(question, temperature=0, max_tokens=24).text
    result = trainer.run(tmp_path / "lighthouse", "--steps", 16, "--batch-size", 3, "--learning-rate", 0.002)
    trainer.serve(result.stderr)
    assert "Copper Heron" in trainer.client.generate(question, model="lighthouse", temperature=0, max_tokens=24).text
