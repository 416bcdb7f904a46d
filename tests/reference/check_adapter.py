"""Check that PEFT loads an adapter from `shardctl train`, and gives the same greedy answers as the cluster.

    shardctl generate --model NAME --temperature 0 --json "A question" | python tests/reference/check_adapter.py FOLDER

It needs torch and peft, and reads any number of such replies. The status is 1 if a tensor or an answer differs.
"""

import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, get_peft_model_state_dict
from safetensors.torch import load_file


def main(folder):
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    saved = load_file(Path(folder, "adapter_model.safetensors"))
    loaded = get_peft_model_state_dict(model)
    verdicts = [saved.keys() == loaded.keys() and all(torch.equal(saved[name], loaded[name]) for name in saved)]
    print("same   " if verdicts[0] else "DIFFERS", f"{len(saved)} tensors")
    for reply in map(json.loads, sys.stdin):
        prompt = torch.tensor([reply["prompt_ids"]])
        has_ended = reply["finish_reason"] == "stop"  # a reply's tokens lack the one that ended it
        length = len(reply["tokens"]) + has_ended
        answer = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=length)[0, prompt.shape[1] :].tolist()
        ends = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
        verdicts.append([token for token in answer if token not in ends] == reply["tokens"])
        print("same   " if verdicts[-1] else "DIFFERS", repr(reply["text"]))
    return 0 if len(verdicts) > 1 and all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
