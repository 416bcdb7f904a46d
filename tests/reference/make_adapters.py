"""Write what PEFT makes of random adapters on every linear module of the tiny checkpoints. Needs torch and peft.

Usage: python make_adapters.py
"""

import json
import re
from pathlib import Path

import numpy as np
import peft
import torch
from random_adapters import SETTINGS, random_adapter
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

HERE = Path(__file__).parent
PROMPT = [(37 * position + 11) % 256 for position in range(20)]


@torch.no_grad()
def reference(model):
    """The modules' shapes by PEFT's paths, and the logits after the prompt."""
    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and re.match(r"model\.(language_model\.|text_model\.)?layers\.", name)
    ]
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **SETTINGS)).eval()
    saved = peft.get_peft_model_state_dict(adapted)
    paths = [name.removesuffix(".lora_A.weight") for name in saved if name.endswith(".lora_A.weight")]
    modules = {path: (len(saved[f"{path}.lora_B.weight"]), saved[f"{path}.lora_A.weight"].shape[1]) for path in paths}
    tensors = {name: torch.from_numpy(values) for name, values in random_adapter(modules).items()}
    assert tensors.keys() == saved.keys()
    peft.set_peft_model_state_dict(adapted, tensors)
    return modules, adapted(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0, -1].numpy()


if __name__ == "__main__":
    arrays = {"prompt": np.array(PROMPT, np.int32)}
    for kind, loader in ("tiny", AutoModelForCausalLM), ("pictures", AutoModelForImageTextToText):
        for folder in sorted((HERE / kind).iterdir()):
            modules, logits = reference(loader.from_pretrained(folder, dtype=torch.float32))
            arrays[f"{kind}/{folder.name}/modules"] = np.array(json.dumps(modules).encode())
            arrays[f"{kind}/{folder.name}/logits"] = logits
    np.savez_compressed(HERE / "adapters.npz", **arrays)
