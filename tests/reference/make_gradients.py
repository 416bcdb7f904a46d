"""Write the loss and the LoRA gradients that PEFT gives in float32. Needs torch; shardctl itself does not.

Usage: python make_gradients.py
"""

from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from training_case import ALPHA, NO_TARGET, RANK, adapter_matrix, examples
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
CHECKPOINTS = ["llama", "llama_biased", "mistral", "qwen2", "qwen3", "phi3", "granite", "gemma3_text", "gemma4_text"]


def gradients(folder):
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear)]
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=[name for name in linear if ".layers." in name])
    model = get_peft_model(base, config)
    trained = {name.replace(".default", ""): each for name, each in model.named_parameters() if each.requires_grad}
    for name, parameter in trained.items():
        parameter.data = torch.from_numpy(adapter_matrix(name, parameter.shape))
    loss = 0
    for tokens, targets in examples():
        logits = model(torch.tensor(tokens[None]).long(), use_cache=False).logits[0]
        targets = torch.tensor(targets).long()
        loss += torch.nn.functional.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum")
    loss.backward()
    return {"loss": loss.item()} | {name: parameter.grad.numpy() for name, parameter in trained.items()}


if __name__ == "__main__":
    for name in CHECKPOINTS:
        np.savez_compressed(HERE / "gradients" / f"{name}.npz", **gradients(HERE / "tiny" / name))
