"""`batch`: a file of prompts in, a file of answers out."""

from shardctl.shared.errors import InvalidRequestError


def batch() -> None:
    """Answer a file of prompts on a running cluster."""
    raise InvalidRequestError("batch is not implemented yet.")
