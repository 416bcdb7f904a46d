"""Put the tiny checkpoints through llama.cpp's converter, and record what it writes in gguf.jsonl.

Needs torch. Usage: python convert_to_gguf.py LLAMA_CPP_FOLDER OUTPUT_FOLDER

The record has each file's metadata and a checksum of each tensor, from which `tests/gguf_files.py` writes the same
tensors again without llama.cpp. `check_gguf.py` runs the converter's own files.
"""

import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

HERE = Path(__file__).parent
VARIANTS = ("llama-linear", "qwen2-yarn", "phi3-long", "phi3-window", "gemma3-old-spelling")
FUSED = ("llama_biased", "qwen3_5_moe_text")
# The families that only mlx runs have no tiny checkpoints. Theirs are made of `random_tensors`, in these shapes.
SHAPE = {
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 288, "head_dim": 16},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256},
    **{"bos_token_id": None, "pad_token_id": None, "eos_token_id": 256},
}
LLAMA3 = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836}
DELEGATED = {
    "cohere": {"logit_scale": 0.5, "use_qk_norm": True},
    "cohere2": {"logit_scale": 0.5, "sliding_window": 7, "rotary_pct": 1.0},
    "ernie4_5": {"use_bias": True},
    "exaone4": {
        **{"sliding_window": 7, "sliding_window_pattern": "LLLG"},
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "rope_parameters": LLAMA3 | {"rope_theta": 1e6, "original_max_position_embeddings": 8192},
    },
    "gemma": {"head_dim": 32},
    "glm4": {},
    "nemotron": {},
    "olmo2": {},
    "olmo3": {
        "sliding_window": 7,
        "rope_parameters": YARN | {"rope_theta": 5e5, "original_max_position_embeddings": 32},
    },
    "seed_oss": {"head_dim": 32},
    "smollm3": {"no_rope_layer_interval": 2},
    "stablelm": {"use_qkv_bias": True},
    "starcoder2": {},
}
SMALL_TENSOR = 16  # values; these are recorded in full, since some are computed


def cases():
    """A name, a tiny checkpoint, changes to its config, and options for the converter."""
    for folder in sorted((HERE / "tiny").iterdir()):
        yield folder.name, folder.name, {}, {}
    for variant in map(json.loads, (HERE / "variants.jsonl").read_text().splitlines()):
        if variant["name"] in VARIANTS:
            yield variant["name"], variant["family"], variant["changes"], {}
    for family in FUSED:
        yield f"{family}-fused", family, {}, {"fuse_qkv": True, "fuse_gate_up_exps": True}


def write_delegated(family, folder):
    """Return its config, and the shape of each tensor."""
    from random_tensors import random_tensors
    from safetensors.numpy import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | DELEGATED[family]))
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    shutil.copytree(HERE / "tiny" / "llama", folder)
    save_file(random_tensors(shapes), folder / "model.safetensors")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    return json.loads((folder / "config.json").read_text()), shapes


def write_copy(family, changes, folder):
    shutil.copytree(HERE / "tiny" / family, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(config))


def pad_tokenizer(folder):
    """With a token for every row of the embedding, or the converter would cut Gemma's short."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    end = tokenizer["added_tokens"][-1] | {"special": True}
    unused = range(end["id"] + 1, SHAPE["vocab_size"])
    tokenizer["added_tokens"] += [end | {"id": token, "content": f"<unused{token}>"} for token in unused]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def convert(folder, target, **options):
    """The converter knows real tokenizers by a hash, so it is told that ours is like GPT-2's."""
    import gguf
    from conversion import get_model_class

    pad_tokenizer(folder)
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    converter = get_model_class("LlamaForCausalLM" if name.startswith("Idefics3") else name)
    converter.no_mtp = True  # the tiny checkpoints have no layer that predicts further tokens
    model = converter(folder, gguf.LlamaFileType.ALL_F32, target, eager=True, **options)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    plain, added = list(tokenizer["model"]["vocab"]), [token["content"] for token in tokenizer["added_tokens"]]
    kinds = [gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(added)
    model.get_vocab_base = lambda: (plain + added, kinds, "gpt-2")
    model.set_vocab = model._set_vocab_gpt2
    model.write()
    return record(target)


def record(path):
    import gguf

    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    metadata = {key: field.contents() for key, field in reader.fields.items() if key.startswith(f"{architecture}.")}
    tensors = {}
    for tensor in reader.tensors:
        is_small = tensor.data.size <= SMALL_TENSOR
        content = tensor.data.ravel().tolist() if is_small else zlib.crc32(tensor.data.tobytes())
        tensors[tensor.name] = [tensor.data.shape, content]
    return {"metadata": {"general.architecture": architecture} | metadata, "tensors": tensors}


if __name__ == "__main__":
    llama_cpp, output = map(Path, sys.argv[1:])
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (HERE / "gguf.jsonl").open("w") as lines:
        for name, family, changes, options in cases():
            write_copy(family, changes, Path(scratch, name))
            case = {"name": name, "family": family, "changes": changes}
            case |= convert(Path(scratch, name), output / f"{name}.gguf", **options)
            print(json.dumps(case, separators=(",", ":")), file=lines)
        for name in DELEGATED:
            config, shapes = write_delegated(name, Path(scratch, name))
            case = {"name": name, "config": config, "shapes": shapes}
            case |= convert(Path(scratch, name), output / f"{name}.gguf")
            print(json.dumps(case, separators=(",", ":")), file=lines)
