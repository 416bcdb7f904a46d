"""Compares the size that `shardctl plan --machines` gives each config in a folder with that of transformers' tensors.

    python tests/reference/check_sizes.py FOLDER [SHARDCTL]

It needs torch and transformers, and the `shardctl` program, which may belong to another environment.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TOLERANCE = 0.03
MACHINES = [{"name": "big", "memory": "512GB", "count": 8}]
MXFP4_BYTES = 17 / 32
UNSUPPORTED = ("NVFP4", "qwen3_vl")


def true_bytes(path):
    """Of the text model's tensors: in 16 bits, as FP8 is held too, but for experts in MXFP4."""
    settings = json.loads(path.read_text())
    is_mxfp4 = settings.pop("quantization_config", {}).get("quant_method") == "mxfp4"
    model_type = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings).get_text_config())
    return sum(
        tensor.numel() * (MXFP4_BYTES if is_mxfp4 and ".experts." in name and tensor.dim() == 3 else 2)
        for name, tensor in model.named_parameters()
    )


def check(path, shardctl, machines):
    """Print its row, and return whether it is near enough, or refused for what is known to be unsupported."""
    started = time.monotonic()
    ran = subprocess.run([shardctl, "plan", path, "--machines", machines, "--json"], capture_output=True, text=True)
    seconds = time.monotonic() - started
    if ran.returncode:
        message = " ".join(ran.stderr.split())
        print(f"{path.stem:36} refused: {message:.110}")
        return any(name in message for name in UNSUPPORTED)
    plan = json.loads(ran.stdout)
    error = plan["weight_bytes"] / true_bytes(path) - 1
    print(f"{path.stem:36} {plan['dtype']:6} {plan['weight_bytes'] / 1e9:8.2f} GB {error:+.2%}, in {seconds:.1f} s")
    return abs(error) <= TOLERANCE


def main(folder, shardctl="shardctl"):
    with tempfile.TemporaryDirectory() as scratch:
        machines = Path(scratch, "machines.json")
        machines.write_text(json.dumps(MACHINES))
        passed = [check(path, shardctl, machines) for path in sorted(Path(folder).resolve().glob("*.json"))]
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
