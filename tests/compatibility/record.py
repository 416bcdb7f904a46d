"""Records the installed shardctl as a release, in releases/NAME.

Run it once for each release, in that release's checkout and with its interpreter:

    .venv/bin/python -m tests.compatibility.record NAME

First add the release's new routes and `--json` commands to interface.py, and its new messages to record_protocol.py.
Never record a release again to make a test pass. The keys that are recorded are made here, and guard nothing.
"""

import os
import sys
import tempfile
from pathlib import Path

from shardctl import Client, LocalCluster
from tests.compatibility import interface
from tests.compatibility.answers import answer, cluster_without_a_model, serving_smol
from tests.compatibility.machine import converted_digests, new_machine
from tests.compatibility.record_protocol import record_protocol
from tests.compatibility.recordings import Release, field_types
from tests.hub import GATED, OPEN
from tests.models import TINY
from tests.processes import READY_SECONDS, Processes, wait_until

_DEFAULT_MODEL = ["--model", OPEN, "--dtype", "q8", "--context", 128, "--kv-tokens", 512, "--stages", 2]
_LOADED_MODELS = {
    GATED: ["--dtype", "q4", "--revision", "main"],
    "llama_biased": ["--dtype", "f32"],
    "mistral": ["--dtype", "f16", "--context", 64],
    "qwen2": ["--optimize", "throughput", "--replicas", 1],
    "qwen3": ["--tensor-parallel", 2],
    "gemma3_text": ["--kv-tokens", 100],
    "mixtral": ["--dtype", "q8"],
    "qwen3_moe": [],
    "qwen3_moe-4bit": [],
    "phi3-8bit": [],
    "phi3-long": ["--context", 256],
}
# No cpu worker ran these in the first release, so only the broker's side of them is recorded.
_MLX_MODELS = {"cohere": [], "granite": ["--dtype", "q8"]}

_SAMPLED = {"temperature": 0.8, "max_tokens": 24, "top_logprobs": 3}
_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.3}
_SMOL_REQUESTS = [
    {"prompt": [{"role": "user", "content": "Why is the sky blue?"}], "seed": 1, **_SAMPLED},
    {"prompt": "One, two, one, two, one,", "seed": 2, "top_p": 0.95, "top_k": 50, **_SAMPLED, **_PENALTIES},
]


def record_interface(release, folder):
    release.write("exports", interface.describe_exports())
    release.write("commands", interface.describe_commands())
    with LocalCluster(TINY, http=True) as cluster, Client(cluster.address) as client, Processes(folder) as processes:
        client.wait_ready(READY_SECONDS)
        outputs = {name: interface.describe_json_output(processes, cluster, name) for name in interface.JSON_COMMANDS}
        routes = {
            route: {"body": body} | interface.describe_route(cluster, route, body)
            for route, body in interface.ROUTES.items()
        }
        release.write("json-output", outputs)
        release.write("routes", routes)
        release.write("metrics", interface.describe_metrics(cluster))
        release.write("status", field_types(client.status()))
        release.write("local-cluster", interface.describe_attributes(cluster))


def record_stored_data(release, folder):
    with new_machine(folder) as machine:
        machine.keys = machine.processes.keys()
        machine.start_broker(*_DEFAULT_MODEL)
        machine.start_workers()
        answers = {OPEN: machine.answer(OPEN)}
        for name, options in (_LOADED_MODELS | _MLX_MODELS).items():
            machine.order("load", machine.id_of(name), "--no-wait", *options)
        answers |= {name: machine.answer(name) for name in _LOADED_MODELS}
        release.write("keys", machine.keys)
        release.write("served", {"options": _DEFAULT_MODEL, "models": machine.served()})
        wait_until(lambda: all(name in machine.state_file.read_text() for name in _MLX_MODELS))
        machine.save(release)
        folders = machine.cache_folders()
        converted = {name: {"answer": answers[name], "files": converted_digests(folders[name])} for name in answers}
        release.write("converted", converted)

        machine.order("unload", OPEN)
        machine.order("load", OPEN, "--dtype", "bf16")
        release.write("unconverted", machine.answer(OPEN))


def record_answers(release, folder):
    recorded = {}
    with cluster_without_a_model(folder) as processes:
        for dtype in ("bf16", "q8", "q4"):
            with serving_smol(processes, dtype, "main") as client:
                revision = client.status()["models"][0]["version"].partition("/")[0]
                answers = [answer(client, request) for request in _SMOL_REQUESTS]
            recorded[dtype] = {"revision": revision, "requests": _SMOL_REQUESTS, "answers": answers}
    release.write("answers", recorded)


def main(name):
    release = Release(name)
    release.folder.mkdir(parents=True)
    for variable in ("SHARDCTL_BROKER", "SHARDCTL_KEY", "SHARDCTL_KEY_FILE"):
        os.environ.pop(variable, None)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("SHARDCTL_HOME", scratch)
        for record in (record_interface, record_protocol, record_stored_data, record_answers):
            folder = Path(scratch, record.__name__)
            folder.mkdir()
            record(release, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
