"""A request whose answer is one vector: a text's embedding, or a document's score."""

from shardctl.broker.core.serving.request import Request
from shardctl.shared.protocol.messages import Finished
from shardctl.shared.protocol.status import Totals
from shardctl.shared.protocol.steps import PoolRequest


class EmbeddingRequest(Request):
    """It is scheduled like a prompt that wants one token, and gets a vector in that token's place."""

    def fits(self, context: int) -> bool:
        return self.prompt_length <= context

    def pool_request(self, span: int) -> PoolRequest:
        return PoolRequest(span, self._prepared.query_length)

    def accept_vector(self, vector: bytes, totals: Totals) -> None:
        totals.count_embedded(self.prompt_length)
        stream = self.stream
        cached_tokens = self._cached_tokens or 0
        stream.emit(Finished(stream.id, stream.next_index, "stop", cached_tokens=cached_tokens, vector=vector))

    def _length_within(self, context: int) -> int:
        return self.prompt_length + 1
