"""Run a language model across several ordinary machines as if they were one.

What is exported here is the public interface. Everything else is private.
"""

from shardctl.client.asynchronous import AsyncClient
from shardctl.client.blocking import Client
from shardctl.client.replies import Event, Reply, ToolCall, Usage
from shardctl.local import LocalCluster
from shardctl.shared.errors import (
    AuthenticationError,
    BrokerError,
    CapacityError,
    ContextLengthError,
    InvalidRequestError,
    ModelError,
    ModelNotFoundError,
    OverloadedError,
    ProtocolError,
    RequestCancelledError,
    RequestTimeoutError,
    ShardctlError,
    WorkerError,
)

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "BrokerError",
    "CapacityError",
    "Client",
    "ContextLengthError",
    "Event",
    "InvalidRequestError",
    "LocalCluster",
    "ModelError",
    "ModelNotFoundError",
    "OverloadedError",
    "ProtocolError",
    "Reply",
    "RequestCancelledError",
    "RequestTimeoutError",
    "ShardctlError",
    "ToolCall",
    "Usage",
    "WorkerError",
]
