"""What an operator can tune, and the limits that keep one client from harming the rest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BrokerSettings:
    """The broker's timeouts and limits. The command line sets the first three, and only tests set the others."""

    # Workers that must have joined before the first model is placed.
    min_workers: int = 1
    # Seconds that requests wait for workers that can hold the model.
    capacity_wait: float = 30.0
    # Seconds that a step may take beyond what the worker's measured speed explains.
    step_timeout: float = 10.0
    # Seconds that a restarted broker waits for the workers that hold its shards.
    restart_grace: float = 3.0
    # Seconds of silence after which a client's requests are dropped.
    lease: float = 15.0

    # Prompt tokens in a step that others wait for: running streams, or the next stage. None follows the cost model.
    chunk_tokens: int | None = None

    max_clients: int = 1024
    max_requests: int = 4096
    max_requests_per_client: int = 1024
    # Bytes of one client's prompts that wait to be tokenized.
    max_pending_bytes: int = 128_000_000
    # Bytes of the decoded pictures of all open requests.
    max_pixel_bytes: int = 512_000_000
    # Events of one request that its client has not acknowledged.
    max_backlog: int = 1024
