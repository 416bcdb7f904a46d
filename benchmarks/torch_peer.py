"""The other side of `benchmarks.encoders`. It runs in a Python that has torch, and imports nothing of ours.

Usage: python torch_peer.py embed|picture MODEL THREADS

Each line that it reads is one piece of work, as JSON. It answers with a line that has the seconds and the result.
"""

import base64
import io
import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any


def embedder(name: str) -> Callable[[Any], Any]:
    """From texts to their vectors."""
    model = import_module("sentence_transformers").SentenceTransformer(name, device="cpu")
    return lambda texts: model.encode(texts).tolist()


def picture_reader(name: str) -> Callable[[Any], Any]:
    """From a picture's file and a question to the length of the prompt and the first token of the answer."""
    transformers = import_module("transformers")
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")

    def first_token(work: dict[str, str]) -> list[int]:
        picture = import_module("PIL.Image").open(io.BytesIO(base64.b64decode(work["picture"])))
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": work["question"]}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=[text], images=[[picture]], add_special_tokens=False, return_tensors="pt")
        *prompt, token = model.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()
        return [len(prompt), token]

    return first_token


def main() -> None:
    kind, name, threads = sys.argv[1:]
    import_module("torch").set_num_threads(int(threads))
    compute = {"embed": embedder, "picture": picture_reader}[kind](name)
    for line in sys.stdin:
        work = json.loads(line)
        start = time.perf_counter()
        result = compute(work)
        print(json.dumps([time.perf_counter() - start, result]), flush=True)


if __name__ == "__main__":
    main()
