"""Embedding and reranking: many texts, each a request of its own."""

import math
import secrets
import struct
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

from shardctl.client.connection import Connection
from shardctl.client.core.generation import Generation
from shardctl.client.waiting import check_task
from shardctl.shared.errors import InvalidRequestError, RequestTimeoutError, ShardctlError
from shardctl.shared.protocol.options import Options
from shardctl.shared.protocol.status import ModelStatus, Task

TextOrIds = str | Sequence[int]

# Enough open requests to fill the steps in flight, and far fewer than the broker allows.
_WINDOW = 128
_WINDOW_OF_ALL_BATCHES = 512
_WINDOW_BYTES = 1_000_000


@dataclass(frozen=True, kw_only=True)
class EmbeddingInput:
    """Texts to embed or, with a query, documents to score against it."""

    texts: Sequence[TextOrIds]
    query: str | None = None
    truncate: bool = True  # cut a text that is longer than the context, which is otherwise refused
    dimensions: int | None = None  # keep so many numbers of each vector, and scale them to a length of 1
    timeout: float = math.inf  # for all the texts together
    keep_alive: float | None = None  # the seconds for which an on-demand model stays placed afterwards

    @property
    def task(self) -> Task:
        return "embed" if self.query is None else "rerank"

    def check(self, model: ModelStatus) -> None:
        check_task(model, self.task)
        wanted = self.dimensions
        if wanted is not None and not (isinstance(wanted, Integral) and 1 <= wanted <= (model.dimensions or 0)):
            raise InvalidRequestError(
                f"dimensions must be between 1 and {model.dimensions} for {model.id}, not {wanted!r:.80}."
            )


class EmbeddingBatch:
    """An `EmbeddingInput` on its way. Only a window of its texts is with the broker at a time.

    Call `advance` at first and after each `on_change`, until it returns True. Closing it cancels what is still open.
    """

    def __init__(
        self,
        request: EmbeddingInput,
        model: ModelStatus,
        connection: Connection,
        running: set["EmbeddingBatch"],
        user: str | None,
    ) -> None:
        request.check(model)
        self.model = model.id
        self.scores_are_logits = model.scores_are_logits
        self.tokens = 0  # of the texts that have ended
        self.on_change: Callable[[], None] = lambda: None  # called on the connection's thread
        self._request = request
        self._options = Options(
            model=model.id, embed=True, truncate=bool(request.truncate), keep_alive=request.keep_alive
        )
        self._connection = connection
        self._user = user
        self._id = secrets.token_hex(8)
        self._deadline = time.monotonic() + request.timeout
        self._packed = [b""] * len(request.texts)  # each text's vector, as it came
        self._submitted = 0
        self._open: dict[int, Generation] = {}  # by the text's index
        self._open_bytes = 0
        self._ended: deque[int] = deque()  # the indices of open texts that are over
        self._running = running  # all the batches of its client, which share a window
        running.add(self)

    def advance(self) -> bool:
        """Take the vectors that have come, and send more texts. Return whether all have come."""
        while self._ended:
            self._collect(self._ended.popleft())
        window = min(_WINDOW, math.ceil(_WINDOW_OF_ALL_BATCHES / len(self._running)))
        while self._submitted < len(self._packed) and len(self._open) < window and self._open_bytes < _WINDOW_BYTES:
            self._submit(self._submitted)
            self._submitted += 1
        return not self._open

    def vector(self, index: int) -> list[float]:
        packed = self._packed[index]
        vector = list(struct.unpack(f"<{len(packed) // 4}f", packed))
        dimensions = self._request.dimensions
        return normalised(vector[:dimensions]) if dimensions else vector

    def vectors(self) -> list[list[float]]:
        return [self.vector(index) for index in range(len(self._packed))]

    def close(self) -> None:
        self._running.discard(self)
        for generation in self._open.values():
            self._connection.abandon(generation)
        self._open.clear()

    def _submit(self, index: int) -> None:
        request = self._request
        try:
            generation = Generation(f"{self._id}#{index}", request.texts[index], self._options, query=request.query)
        except InvalidRequestError as error:
            raise self._explained(error, index) from None
        generation.user = self._user
        generation.group = self._id if len(self._packed) > 1 else None
        generation.on_change = partial(self._on_end, index)
        self._open[index] = generation
        self._open_bytes += generation.unanswered_bytes
        self._connection.submit(generation, max(self._deadline - time.monotonic(), 0))

    def _on_end(self, index: int) -> None:
        """Wake the caller only for an error or for half a window, since waking costs more than a text does."""
        generation = self._open.get(index)
        self._ended.append(index)
        if (generation and generation.error) or 2 * len(self._ended) >= len(self._open):
            self.on_change()

    def _collect(self, index: int) -> None:
        generation = self._open.pop(index)
        self._open_bytes -= generation.unanswered_bytes
        if generation.error:
            raise self._explained(generation.error, index)
        if not (generation.started and generation.finished and generation.finished.vector):
            raise ShardctlError("This client is closed.")  # which is what cancels a text
        self._packed[index] = generation.finished.vector
        self.tokens += len(generation.started.prompt)

    def _explained(self, error: ShardctlError, index: int) -> ShardctlError:
        """Return a text's error as the whole batch's."""
        if isinstance(error, RequestTimeoutError):
            return RequestTimeoutError(f"The texts were not done within the timeout of {self._request.timeout:g} s.")
        if isinstance(error, InvalidRequestError) and len(self._packed) > 1:
            noun = "Text" if self._request.query is None else "Document"
            return type(error)(f"{noun} {index + 1:,} of {len(self._packed):,}: {error}")
        return error


def normalised(vector: list[float]) -> list[float]:
    length = math.hypot(*vector)
    return [value / length for value in vector] if length else vector


def parse_texts(given: Any) -> list[TextOrIds]:
    """Return a list of texts. A string, or a list of token ids, is one text."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidRequestError(f"The texts must be a string or a list, not {type(given).__name__}.")
    texts = list(given)
    if texts and _is_token_ids(texts):
        return [texts]
    for number, text in enumerate(texts, 1):
        if not (isinstance(text, str) or _is_token_ids(text)):
            raise InvalidRequestError(f"Text {number:,} must be a string or a list of token ids, not {text!r:.80}.")
    return texts


def parse_documents(query: object, documents: Any) -> list[TextOrIds]:
    if not isinstance(query, str):
        raise InvalidRequestError(f"The query must be a string, not {query!r:.80}.")
    texts = parse_texts(documents)
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError("The documents must be strings.")
    return texts


def _is_token_ids(given: Any) -> bool:
    """NumPy's arrays and integers count too."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple):
        return False
    return all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, ids)))
