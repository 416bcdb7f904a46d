"""The queue of the models that wait for memory."""

from typing import NamedTuple


class _Turn(NamedTuple):
    is_recovering: bool = False  # it goes before those that are not
    claimed: frozenset[str] = frozenset()  # the on-demand models that must give way to it
    planned_version: int | None = None  # of the worker registry, when that was worked out


class Turns:
    """The models that have no pipeline, in order of arrival, and the on-demand models whose memory each has claimed.

    A claimed model begins no more requests, so it is sure to become idle. Its memory goes to the earliest claim.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, _Turn] = {}

    def join(self, name: str, is_recovering: bool) -> None:
        """One that waits already keeps its place."""
        self._waiting[name] = self._waiting.get(name, _Turn())._replace(is_recovering=is_recovering)

    def leave(self, name: str) -> None:
        self._waiting.pop(name, None)

    def claim(self, name: str, claimed: frozenset[str], planned_version: int) -> None:
        if name in self._waiting:
            self._waiting[name] = self._waiting[name]._replace(claimed=claimed, planned_version=planned_version)

    def claimed_by(self, name: str) -> frozenset[str]:
        return self._waiting.get(name, _Turn()).claimed

    def is_claimed(self, name: str) -> bool:
        return any(name in turn.claimed for turn in self._waiting.values())

    def may_displace(self, name: str, displaced: frozenset[str], version: int) -> bool:
        """Whether every model ahead of it has been planned for the cluster as it is now, and wants none of those."""
        for other, turn in sorted(self._waiting.items(), key=lambda item: not item[1].is_recovering):
            if other == name:
                break
            if turn.planned_version != version or turn.claimed & displaced:
                return False
        return True
