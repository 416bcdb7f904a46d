"""Put the tiny checkpoints that see through llama.cpp's converter, and record what it writes in gguf-pictures.jsonl.

Needs torch. Usage: python convert_pictures_to_gguf.py LLAMA_CPP_FOLDER OUTPUT_FOLDER

The record is like that of `convert_to_gguf.py`. The output has a folder for each, with the tower in four precisions.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from convert_to_gguf import HERE, convert, record

PRECISIONS = {"F32": "ALL_F32", "F16": "MOSTLY_F16", "BF16": "MOSTLY_BF16", "Q8_0": "MOSTLY_Q8_0"}


def name_as_published(folder):
    """The converter knows Gemma 3's tower only by the names that transformers used to save."""
    from safetensors.torch import load_file, save_file

    file = folder / "model.safetensors"
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    save_file(
        {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors.items()}, file
    )


def convert_tower(folder, output):
    import gguf
    from conversion import get_model_class

    converter = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0], mmproj=True)
    for precision, file_type in PRECISIONS.items():
        converter(folder, gguf.LlamaFileType[file_type], output / f"mmproj-{precision}.gguf", eager=True).write()
    return record(output / "mmproj-F32.gguf")


if __name__ == "__main__":
    llama_cpp, output = map(Path, sys.argv[1:])
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    with tempfile.TemporaryDirectory() as scratch, (HERE / "gguf-pictures.jsonl").open("w") as lines:
        for name in sorted(folder.name for folder in (HERE / "pictures").iterdir()):
            folder = shutil.copytree(HERE / "pictures" / name, Path(scratch, name))
            if name == "gemma3":
                name_as_published(folder)
            (output / name).mkdir(parents=True, exist_ok=True)
            case = {"name": name, "model": convert(folder, output / name / "model.gguf")}
            case["mmproj"] = convert_tower(folder, output / name)
            print(json.dumps(case, separators=(",", ":")), file=lines)
