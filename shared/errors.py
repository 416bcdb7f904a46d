"""Every failure that shardctl reports. A message names the cause and, where there is one, the remedy."""

from typing import ClassVar, Self

from msgspec import Struct


class ShardctlError(Exception):
    """The base of every failure. `code` names its kind on the wire and never changes."""

    code: ClassVar[str] = "error"


class InvalidRequestError(ShardctlError):
    """The request or an option is wrong as it stands; repeating it cannot help."""

    code = "invalid_request"


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for an answer in the model's context, or has more pictures than a request may."""

    code = "context_length"


class ModelError(ShardctlError):
    """The model cannot be fetched, read or run."""

    code = "model"


class ModelNotFoundError(ModelError):
    """No such model exists, or the cluster does not serve it."""

    code = "model_not_found"


class CapacityError(ShardctlError):
    """The workers that are present cannot hold the model."""

    code = "capacity"


class OverloadedError(ShardctlError):
    """A queue is full; the same request may succeed later."""

    code = "overloaded"


class WorkerError(ShardctlError):
    """A worker could not start, or failed at work that no other worker could finish."""

    code = "worker"


class LinkError(WorkerError):
    """The ranks of a tensor-parallel stage cannot reach each other."""

    code = "link"


class JobInterruptedError(ShardctlError):
    """A training job lost a worker or its broker. It can begin again from its last checkpoint."""

    code = "interrupted"


class BrokerError(ShardctlError):
    """The broker could not start, or cannot be reached."""

    code = "broker"


class AuthenticationError(ShardctlError):
    """The key is missing, wrong, or does not allow this."""

    code = "authentication"


class RequestTimeoutError(ShardctlError):
    """The caller's own time limit passed."""

    code = "timeout"


class RequestCancelledError(ShardctlError):
    """An operator ended the request."""

    code = "cancelled"


class ProtocolError(ShardctlError):
    """A message is malformed, too large, or from another protocol version."""

    code = "protocol"


class Failure(Struct, frozen=True):
    """An error as it crosses the wire."""

    code: str
    message: str

    @classmethod
    def of(cls, error: ShardctlError) -> Self:
        return cls(error.code, str(error).encode(errors="backslashreplace").decode())

    def error(self) -> ShardctlError:
        return _ERRORS.get(self.code, ShardctlError)(self.message)


def _with_descendants(kind: type[ShardctlError]) -> list[type[ShardctlError]]:
    return [kind, *(found for child in kind.__subclasses__() for found in _with_descendants(child))]


_ERRORS = {kind.code: kind for kind in _with_descendants(ShardctlError)}
