"""Check the tokenizers of GGUF files against llama.cpp's test vectors.

    python -m tests.reference.check_tokenizers FOLDER_OR_FILE...

It takes each `NAME.gguf` that has a `NAME.gguf.inp` and a `NAME.gguf.out`, as those in llama.cpp's `models` do. Every
text must give the ids that llama.cpp gives, come back from the detokenizer, and pass a grammar that asks for it. The
status is 1 if any does not. A tokenizer that shardctl refuses is listed with the reason.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.sources import open_container, pin
from shardctl.shared.errors import ModelError
from shardctl.shared.protocol.answer_format import AnswerFormat

SEPARATOR = "\n__ggml_vocab_test__\n"


def read_vectors(file):
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    ids = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    return list(zip(texts, ids, strict=True))


def detokenized(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer.bytes_of, (), [], tokenizer.adds_first_space)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


def without_bos(tokenizer, text):
    return tokenizer.encode(text)[len(tokenizer.encode("")) :]


def passes_grammar(tokenizer, text):
    """Whether the text, as a JSON string in its own tokens, may be an answer, and then end."""
    grammar = tokenizer.grammar(AnswerFormat(json_schema={"type": "string"}), "never", 0)
    previous = []
    for token in [*without_bos(tokenizer, json.dumps(text, ensure_ascii=False)), min(tokenizer.end_tokens)]:
        if not np.unpackbits(np.frombuffer(grammar.advance(previous), np.uint8), bitorder="little")[token]:
            return False
        previous = [token]
    return True


def faults(tokenizer, text, ids):
    if (ours := without_bos(tokenizer, text)) != ids:
        yield f"gives {ours}, not {ids}"
    if (decoded := detokenized(tokenizer, ids)) != text:
        yield f"comes back as {decoded!r}"
    if not passes_grammar(tokenizer, text):
        yield "does not pass a grammar"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    paths = parser.parse_args(arguments).paths
    files = [file for path in paths for file in (sorted(path.glob("*.gguf")) if path.is_dir() else [path])]
    files = [file for file in files if Path(f"{file}.inp").exists()]
    if not files:
        parser.error("no GGUF file with test vectors was found")
    has_failed = False
    for file in files:
        try:
            tokenizer = Tokenizer(open_container(pin(str(file))))
        except ModelError as error:
            print(f"refused   {file.name}: {str(error).partition(' Supported')[0]}")
            continue
        vectors = read_vectors(file)
        failed = {text: found for text, ids in vectors if (found := list(faults(tokenizer, text, ids)))}
        print(f"{len(vectors) - len(failed)} of {len(vectors)}  {file.name}")
        for text, found in failed.items():
            print(f"    {text!r} {'; '.join(found)}")
        has_failed |= bool(failed)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
