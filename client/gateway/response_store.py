"""The conversations that `previous_response_id` can continue."""

from collections import OrderedDict
from typing import Any

import msgspec

from shardctl.shared.errors import InvalidRequestError

MAX_STORED_RESPONSES = 1024
MAX_STORED_BYTES = 32 * 2**20


class ResponseStore:
    """The input and output items of one API key's latest responses, in memory. The least recently used go first."""

    def __init__(self) -> None:
        self._encoded: OrderedDict[str, bytes] = OrderedDict()  # by response id
        self._size = 0

    def put(self, response_id: str, items: list[dict[str, Any]]) -> None:
        encoded = msgspec.json.encode(items)
        if len(encoded) > MAX_STORED_BYTES:
            return
        self._encoded[response_id] = encoded
        self._size += len(encoded)
        while len(self._encoded) > MAX_STORED_RESPONSES or self._size > MAX_STORED_BYTES:
            _, oldest = self._encoded.popitem(last=False)
            self._size -= len(oldest)

    def get(self, response_id: str) -> list[dict[str, Any]]:
        if response_id not in self._encoded:
            raise InvalidRequestError(
                f"The previous_response_id {response_id!r:.80} is not stored. Send the whole conversation as input."
            )
        self._encoded.move_to_end(response_id)
        return msgspec.json.decode(self._encoded[response_id], type=list[dict[str, Any]])
