"""The checkpoints whose weights workers may fetch from the broker."""

from collections.abc import Collection

from shardctl.broker.core.interfaces import ModelResolver, WeightSource
from shardctl.shared.errors import OverloadedError
from shardctl.shared.models.spec import Source


class WeightSources:
    """Those that have been opened for a `Fetch`. Each stays open for as long as it is served."""

    def __init__(self, resolver: ModelResolver) -> None:
        self._resolver = resolver
        self._opened: dict[Source, WeightSource] = {}

    def find(self, source: Source, served: Collection[Source]) -> WeightSource:
        if source not in served:
            # The worker tries again, since a restarted broker may still be opening the model.
            raise OverloadedError(f"The broker does not serve that version of {source.location:.200}.")
        if source not in self._opened:
            self._opened[source] = self._resolver.weight_source(source)
        return self._opened[source]

    def keep_only(self, served: Collection[Source]) -> None:
        self._opened = {source: opened for source, opened in self._opened.items() if source in served}
