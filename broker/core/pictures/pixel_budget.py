"""The bound on the decoded pictures of all open requests, which may be thousands of times as large as their files."""

from collections import Counter
from collections.abc import Sequence

from shardctl.broker.core.interfaces import PromptTile
from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.errors import OverloadedError


class PixelBudget:
    """The bytes of the tiles that open requests hold. A tile that several have counts once."""

    def __init__(self, limit: int) -> None:
        self.used = 0
        self._limit = limit
        self._holders = Counter[bytes]()  # by digest

    def take(self, tiles: Sequence[PromptTile]) -> None:
        """Raises, and takes nothing, if they do not fit beside those of other requests."""
        new = {each.digest: len(each.tile.pixels) for each in tiles if each.digest not in self._holders}
        if new and self.used and self.used + sum(new.values()) > self._limit:
            raise OverloadedError(
                f"The pictures of open requests take {format_bytes(self.used)}, and the limit is "
                f"{format_bytes(self._limit)}. Try again when some have finished."
            )
        self.used += sum(new.values())
        self._holders.update(each.digest for each in tiles)

    def give_back(self, tiles: Sequence[PromptTile]) -> None:
        for each in tiles:
            self._holders[each.digest] -= 1
            if not self._holders[each.digest]:
                del self._holders[each.digest]
                self.used -= len(each.tile.pixels)
