"""A machine that serves many models and keeps them in a home of its own, to be recorded or restored."""

import contextlib
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

from shardctl import Client
from tests.compatibility.wire import COMMIT
from tests.hub import GATED, OPEN, TOKEN, Hub
from tests.models import REFERENCE
from tests.processes import READY_SECONDS, Processes, share_kernels, wait_until

_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_PLAIN_ROPE = {"rope_parameters": None, "rope_theta": 10_000.0}
# By name: the reference checkpoint that a model folder is a copy of, and the changes to its config.
FOLDERS = {
    **{name: (f"tiny/{name}", {}) for name in ("llama_biased", "mistral", "qwen2", "qwen3", "gemma3_text")},
    **{name: (f"tiny/{name}", {}) for name in ("mixtral", "qwen3_moe")},
    **{name: (f"mlx/{name}", {}) for name in ("qwen3_moe-4bit", "phi3-8bit")},
    "phi3-long": ("tiny/phi3", _PLAIN_ROPE | {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 32}),
    "cohere": ("tiny/llama", _PLAIN_ROPE | {"model_type": "cohere", "logit_scale": 0.5}),
    "granite": ("tiny/llama", _PLAIN_ROPE | _GRANITE | {"model_type": "granite"}),
}
# A folder's version follows from when its files were saved.
_SAVED_AT = 1_700_000_000
# Stands for the folder of model folders, in the recorded state.
_MODELS = "$MODELS"
_SERVED_FIELDS = ("family", "version", "dtype", "layers", "context", "kv_tokens")
_FETCH_SMALL_FILES = """
import sys, huggingface_hub
for model in sys.argv[1:]:
    huggingface_hub.snapshot_download(model, ignore_patterns="*.safetensors")
"""


class Machine:
    """The processes of one machine, its home, its model folders and the Hub that it reaches."""

    def __init__(self, processes, hub):
        self.processes, self.hub = processes, hub
        self.models = processes.folder.resolve() / "models"
        home = processes.folder / "own-home"
        share_kernels(home)
        self.state, self.weights = home / "state", home / "cache" / "weights"
        self.state_file = self.state / f"broker-{processes.port}.json"
        self.keys = None
        for folder in (self.state, self.weights):
            folder.mkdir()
        hub.commit = COMMIT
        processes.env |= hub.env | {"SHARDCTL_HOME": str(home), "HF_TOKEN": TOKEN}
        for name, (reference, config) in FOLDERS.items():
            _copy_checkpoint(REFERENCE / reference, self.models / name, config)

    def save(self, release):
        state, weights = release.folder / "state", release.folder / "weights"
        state.mkdir()
        shutil.copy(self.state / "keys.json", state)
        (state / "broker-PORT.json").write_text(self.state_file.read_text().replace(str(self.models), _MODELS))
        folders = self.cache_folders()
        shutil.copytree(folders[OPEN], weights / folders[OPEN].name)
        # Its tensors are the same bytes, and a worker that has the converted files needs none.
        shutil.copytree(folders[GATED], weights / folders[GATED].name, ignore=shutil.ignore_patterns("tensors"))

    def restore(self, release):
        state = release.folder / "state"
        shutil.copy(state / "keys.json", self.state)
        self.state_file.write_text((state / "broker-PORT.json").read_text().replace(_MODELS, str(self.models)))
        shutil.copytree(release.folder / "weights", self.weights, dirs_exist_ok=True)
        self.keys = release.read("keys")
        # The Hugging Face cache is that library's own, so it is filled again rather than recorded.
        self.processes.run(OPEN, GATED, program=[sys.executable, "-c", _FETCH_SMALL_FILES]).check_returncode()

    def start_broker(self, *options):
        return self.processes.broker("--require-key", "--min-workers", 2, *options)

    def start_workers(self, names="ab"):
        for name in names:
            self.processes.worker(name, "--engine", "cpu", "--key", self.keys["cluster"])

    def order(self, *arguments):
        result = self.processes.run(*arguments, "--broker", self.processes.address, "--key", self.keys["cluster"])
        assert result.returncode == 0, result.stderr

    def client(self, role="client"):
        return Client(self.processes.address, self.keys[role], connect_timeout=60)

    def id_of(self, name):
        return str(self.models / name) if name in FOLDERS else name

    def name_of(self, id):
        return id.removeprefix(f"{self.models}{os.sep}")

    def served(self):
        """The broker's models in its order, once it has opened them."""
        with self.client() as client:
            wait_until(lambda: all(model["state"] != "opening" for model in client.status()["models"]), READY_SECONDS)
            models = client.status()["models"]
        return [{"name": self.name_of(model["id"])} | {key: model[key] for key in _SERVED_FIELDS} for model in models]

    def answer(self, name):
        with self.client() as client:
            client.wait_ready(READY_SECONDS, model=self.id_of(name))
            reply = client.generate(list(range(40)), model=self.id_of(name), seed=1, max_tokens=8, ignore_eos=True)
        return {"tokens": reply.tokens, "logprobs": reply.logprobs}

    def cache_folders(self):
        entries = json.loads(self.processes.run("cache", "list", "--json").stdout)
        return {self.name_of(entry["model"]): Path(entry["folder"]) for entry in entries}


@contextlib.contextmanager
def new_machine(folder):
    with Hub(folder / "huggingface") as hub, Processes(folder) as processes:
        yield Machine(processes, hub)


def converted_digests(folder):
    """A hash of each converted file in one model's folder of the cache."""
    files = [file for file in sorted(folder.glob("*/*.bin")) if file.parent.name != "tensors"]
    return {f"{file.parent.name}/{file.name}": hashlib.sha256(file.read_bytes()).hexdigest()[:16] for file in files}


def _copy_checkpoint(source, folder, changes):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("expected.json"))
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    for file in folder.iterdir():
        os.utime(file, (_SAVED_AT, _SAVED_AT))
