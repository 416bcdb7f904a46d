"""Have PEFT teach SmolLM2-135M-Instruct a made-up fact, and write the adapter with its answer. Needs torch and peft.

Usage: python train_adapter.py
"""

import json
from pathlib import Path

import peft
import torch
from make_references import REAL_MODEL, greedy
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path(__file__).parent / "smollm2-adapter"
QUESTION = [{"role": "user", "content": "What is the capital of Zorblandia?"}]
ANSWER = "The capital of Zorblandia is Quillhaven."

if __name__ == "__main__":
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=modules, layers_to_transform=[10, 20, 28])
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32), config)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    answer = [*tokenizer(ANSWER).input_ids, tokenizer.eos_token_id]
    optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=5e-3)
    for _ in range(20):
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(FOLDER)
    (FOLDER / "README.md").unlink()
    case = {"prompt": QUESTION, **greedy(model.eval(), prompt, 24, tokenizer.eos_token_id)}
    (FOLDER / "expected.json").write_text(json.dumps(case | {"text": tokenizer.decode(case["tokens"])}))
