"""The HTTP status of each kind of failure."""

from shardctl.shared import errors

_STATUSES: dict[type[errors.ShardctlError], int] = {
    errors.InvalidRequestError: 400,
    errors.AuthenticationError: 401,
    errors.ModelNotFoundError: 404,
    errors.RequestCancelledError: 410,  # which no SDK tries again
    errors.OverloadedError: 429,
    errors.ModelError: 503,
    errors.CapacityError: 503,
    errors.BrokerError: 503,
    errors.RequestTimeoutError: 504,
}


class HttpError(errors.ShardctlError):
    """A failure that only the gateway has, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: errors.ShardctlError) -> int:
    if isinstance(error, HttpError):
        return error.status
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status
    return 500
