"""A file's examples as token ids, which the broker's tokenizer gives."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.progress import track

from shardctl.cli.documents import Document, cut_into_windows
from shardctl.cli.terminal import say, stderr
from shardctl.client.admin import AdminClient
from shardctl.client.blocking import wait_for
from shardctl.client.core.generation import Generation
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import ContextLengthError, InvalidRequestError
from shardctl.shared.protocol.training import NO_TARGET, Example, MicroBatch

# Enough to keep the broker's tokenizer busy, and within its limit on waiting prompts whatever their size.
_REQUESTS_AT_ONCE = 16
_LINES_NAMED = 3


class Dataset:
    """Examples end to end, in 8 bytes a row. A row is a token with the next one as its target, if that counts."""

    def __init__(self) -> None:
        self.longest = 0  # in rows
        self._tokens = array("i")
        self._targets = array("i")
        self._starts = array("q", [0])

    def __len__(self) -> int:
        return len(self._starts) - 1

    @property
    def rows(self) -> int:
        return len(self._tokens)

    @property
    def targets(self) -> int:
        return self.rows - self._targets.count(NO_TARGET)

    def add(self, example: Example) -> None:
        targets = array("i", [NO_TARGET]) * len(example.tokens)
        for start, end in example.answers:
            targets[start:end] = array("i", example.tokens[start:end])
        self._tokens.extend(example.tokens[:-1])
        self._targets.extend(targets[1:])
        self._starts.append(len(self._tokens))
        self.longest = max(self.longest, len(example.tokens) - 1)

    def rows_of(self, index: int) -> int:
        return self._starts[index + 1] - self._starts[index]

    def targets_of(self, index: int) -> int:
        return self.rows_of(index) - self._targets[self._place(index)].count(NO_TARGET)

    def micro_batch(self, indices: Sequence[int]) -> MicroBatch:
        return MicroBatch(
            lengths=tuple(map(self.rows_of, indices)),
            tokens=b"".join(self._tokens[self._place(index)] for index in indices),
            targets=b"".join(self._targets[self._place(index)] for index in indices),
        )

    def _place(self, index: int) -> slice:
        return slice(self._starts[index], self._starts[index + 1])


def tokenize(client: AdminClient, model: str, name: str, documents: list[Document], max_length: int) -> Dataset:
    """Check every document, and say what the file `name` holds and what of it is left out."""
    dataset = Dataset()
    too_long: list[Document] = []
    too_short: list[Document] = []
    requests = _requests(client, model, documents)
    with_progress = track(
        requests, "tokenizing", total=len(documents), console=stderr, transient=True, disable=not stderr.is_terminal
    )
    for document, request in with_progress:
        examples = _examples(document, request, max_length) if request else []
        if examples is None:
            too_long.append(document)
        elif not examples:
            too_short.append(document)
        for example in examples or ():
            dataset.add(example)
    length = f"longer than --max-length, {max_length:,} tokens"
    if not dataset:
        cause = f"{len(too_long):,} are {length}" if too_long else "none has two tokens"
        raise InvalidRequestError(f"{name} has no example to use: {cause}.")
    say(f"{name}: {_count(len(dataset))}, {dataset.rows + len(dataset):,} tokens, {dataset.targets:,} to predict.")
    _report_left_out(too_long, length)
    _report_left_out(too_short, "shorter than two tokens")
    return dataset


def _requests(
    client: AdminClient, model: str, documents: list[Document]
) -> Iterator[tuple[Document, Generation | None]]:
    """Yield them in order, with some later ones already sent. An empty text needs none."""
    sent: deque[tuple[Document, Generation | None]] = deque()
    for document in documents:
        keywords: GenerateKwargs = {**(document.keywords or {}), "model": model}
        with _naming(document):
            request = (
                client.start_tokenizing(document.content, keywords, document.completion) if document.content else None
            )
        sent.append((document, request))
        if len(sent) == _REQUESTS_AT_ONCE:
            yield sent.popleft()
    yield from sent


def _examples(document: Document, request: Generation, max_length: int) -> Sequence[Example] | None:
    """None if it is too long. A plain text never is, since it is cut into windows."""
    if isinstance(wait_for(request).error, ContextLengthError):
        return None
    with _naming(document):
        if request.error:
            raise request.error
    assert request.started
    if not request.options.as_examples:
        windows = cut_into_windows(request.started.prompt, max_length)
        return [Example(tuple(window), ((1, len(window)),)) for window in windows]
    examples = request.started.examples
    return None if any(len(example.tokens) > max_length for example in examples) else examples


@contextmanager
def _naming(document: Document) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{document.location}: {error}") from None


def _report_left_out(documents: list[Document], reason: str) -> None:
    if documents:
        places = "; ".join(document.location for document in documents[:_LINES_NAMED])
        more = f"; and {len(documents) - _LINES_NAMED:,} more" if len(documents) > _LINES_NAMED else ""
        say(f"Left out {_count(len(documents))} {reason}: {places}{more}.", "yellow")


def _count(examples: int) -> str:
    return f"{examples:,} example{'' if examples == 1 else 's'}"
