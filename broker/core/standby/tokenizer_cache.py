"""Tokenizers that outlive a `Broker`, since opening one takes seconds."""

from collections.abc import Collection

from shardctl.broker.core.interfaces import ModelResolver, PinnedModel, PromptPreparer, WeightSource
from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.options import ServeOptions


class TokenizerCache:
    """A `ModelResolver` that opens each model's tokenizer once, and leaves all else to another."""

    def __init__(self, resolver: ModelResolver) -> None:
        self._resolver = resolver
        self._opened: dict[Model, PromptPreparer] = {}  # the threads of jobs add to it

    def describe(self, options: ServeOptions, pinned: PinnedModel | None = None, /) -> Model:
        return self._resolver.describe(options, pinned)

    def describe_draft(self, options: ServeOptions, target: Model, /, *, is_trusted: bool = False) -> Model:
        return self._resolver.describe_draft(options, target, is_trusted=is_trusted)

    def open_tokenizer(self, model: Model) -> PromptPreparer:
        preparer = self._opened.get(model) or self._resolver.open_tokenizer(model)
        self._opened[model] = preparer
        return preparer

    def weight_source(self, source: Source) -> WeightSource:
        return self._resolver.weight_source(source)

    def keep_only(self, models: Collection[Model | None]) -> None:
        self._opened = {model: preparer for model, preparer in self._opened.copy().items() if model in models}
