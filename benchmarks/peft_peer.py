"""The other side of `benchmarks.training`. It runs in a Python that has torch and PEFT, and imports nothing of ours.

Usage: python peft_peer.py BATCH.json MODEL DTYPE THREADS RANK STEPS

The file holds lists of token ids, all equally long. Each step trains on all of them, and prints a line of JSON as
`shardctl train --json` does.
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path


def main() -> None:
    file, name, dtype, threads, rank, steps = sys.argv[1:]
    torch, transformers, peft = map(import_module, ("torch", "transformers", "peft"))
    torch.set_num_threads(int(threads))
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    config = peft.LoraConfig(r=int(rank), lora_alpha=2 * int(rank), target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(parameters, lr=3e-4, fused=True)
    batch = torch.tensor(json.loads(Path(file).read_text()))
    tokens, targets = batch[:, :-1], batch[:, 1:].flatten()
    for step in range(1, int(steps) + 1):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(model(tokens, use_cache=False).logits.flatten(0, 1), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        seconds = time.perf_counter() - start
        print(json.dumps({"step": step, "loss": loss.item(), "tokens": len(targets), "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
