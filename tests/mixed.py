"""What tests send to the models of `mixed_cluster`, and what they should get."""

import base64

import pytest

from tests import drawings
from tests.models import REFERENCE, TINY_EMBEDDER, TINY_RERANKER, embedding_cases

SEEING = str(REFERENCE / "pictures" / "gemma3")
# Of one size, so that only their pixels tell them apart.
RED = drawings.file_of(drawings.shape("red", "circle", 64, 48))
PATTERN = drawings.file_of(drawings.pattern(64, 48))
QUESTION = "What is it?"
ANSWER_TOKENS = 8

# The last text is past the context.
TEXTS = [case["text"] for case in embedding_cases(TINY_EMBEDDER)]
TOKEN_IDS = [case["ids"] for case in embedding_cases(TINY_EMBEDDER)]
VECTORS = [pytest.approx(case["vector"], abs=1e-3) for case in embedding_cases(TINY_EMBEDDER)]
QUERY = embedding_cases(TINY_RERANKER)[0]["query"]
SCORES = [case["vector"][0] for case in embedding_cases(TINY_RERANKER)]


def shortened(index, dimensions):
    """The start of a text's vector, scaled to a length of 1."""
    start = embedding_cases(TINY_EMBEDDER)[index]["vector"][:dimensions]
    length = sum(value * value for value in start) ** 0.5
    return pytest.approx([value / length for value in start], abs=5e-3)


def as_base64(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{as_base64(file)}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def with_data(messages, pictures):
    """The messages as a program sends them, with each picture's file in a URL."""
    files = iter(pictures)

    def sent(part):
        return image_part(data_url(next(files))) if part["type"] == "image" else part

    return [
        message if isinstance(message["content"], str) else message | {"content": list(map(sent, message["content"]))}
        for message in messages
    ]


def asking_about(*files):
    parts = [image_part(data_url(file)) for file in files]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def greedy(client, messages):
    return client.generate(messages, model=SEEING, temperature=0, max_tokens=ANSWER_TOKENS)
