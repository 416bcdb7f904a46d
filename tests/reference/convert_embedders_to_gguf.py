"""Put the tiny embedders and the reranker through llama.cpp's converter, and record that in gguf-embedders.jsonl.

Needs torch. Usage: python convert_embedders_to_gguf.py LLAMA_CPP_FOLDER OUTPUT_FOLDER

The record is like that of `convert_to_gguf.py`. The files have no tokenizers, which the converter would not know.
"""

import json
import sys
from pathlib import Path

from convert_to_gguf import HERE, record


def convert(folder, target):
    import gguf
    from conversion import get_model_class

    converter = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    model = converter(folder, gguf.LlamaFileType.ALL_F32, target, eager=True)
    model.set_vocab = lambda: None
    model.write()
    return record(target)


if __name__ == "__main__":
    llama_cpp, output = map(Path, sys.argv[1:])
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    output.mkdir(parents=True, exist_ok=True)
    with (HERE / "gguf-embedders.jsonl").open("w") as lines:
        for folder in sorted(path for path in (HERE / "embeddings").iterdir() if path.is_dir()):
            case = {"name": folder.name} | convert(folder, output / f"{folder.name}.gguf")
            print(json.dumps(case, separators=(",", ":")), file=lines)
