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


def prepared_copy(family, changes, folder):
    """With a token for every row of the embedding, or the converter would cut Gemma's short."""
    shutil.copytree(HERE / "tiny" / family, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    [end] = tokenizer["added_tokens"]
    unused = range(end["id"] + 1, config["vocab_size"])
    tokenizer["added_tokens"] += [end | {"id": token, "content": f"<unused{token}>"} for token in unused]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return config


def convert(folder, config, options, target):
    """The converter knows real tokenizers by a hash, so it is told that ours is like GPT-2's."""
    import gguf
    from conversion import get_model_class

    converter = get_model_class(config["architectures"][0])
    converter.no_mtp = True  # the tiny checkpoints have no layer that predicts further tokens
    model = converter(folder, gguf.LlamaFileType.ALL_F32, target, eager=True, **options)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    plain, added = list(tokenizer["model"]["vocab"]), [token["content"] for token in tokenizer["added_tokens"]]
    kinds = [gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(added)
    model.get_vocab_base = lambda: (plain + added, kinds, "gpt-2")
    model.set_vocab = model._set_vocab_gpt2
    model.write()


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
            folder, target = Path(scratch, name), output / f"{name}.gguf"
            convert(folder, prepared_copy(family, changes, folder), options, target)
            case = {"name": name, "family": family, "changes": changes} | record(target)
            print(json.dumps(case, separators=(",", ":")), file=lines)
