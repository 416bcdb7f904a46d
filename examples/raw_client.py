"""Stream an answer with nothing but pyzmq and msgpack, as docs/protocol.md describes.

Start a cluster with `shardctl up`, and then: python examples/raw_client.py "Why is the sky blue?"

It is for a broker on loopback that asks for no key, and it does not resume after a lost connection.
"""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from typing import Any

import msgpack
import zmq

Message = dict[str, Any]

REQUEST_ID = "question"  # it need only be unique on this connection
ACK_SECONDS = 1.0
ACK_EVENTS = 128
SILENCE_SECONDS = 5.0


class AnswerError(Exception):
    """Why there is no complete answer."""


class Connection:
    """A DEALER for what is said to the broker and its replies, and a SUB for the events of requests."""

    def __init__(self, context: zmq.Context, address: str) -> None:
        host, _, port = address.rpartition(":")
        self.dealer = context.socket(zmq.DEALER)
        self.dealer.connect(f"tcp://{host}:{port}")
        self.stream = context.socket(zmq.SUB)
        self.stream.connect(f"tcp://{host}:{int(port) + 1}")
        self.heard_at = time.monotonic()

    def send(self, message: Message, *payload: Message) -> None:
        header = {"version": 1, "message": message}
        self.dealer.send_multipart([msgpack.packb(frame) for frame in (header, *payload)])

    def receive(self) -> list[Message]:
        """Return what arrives on either socket within a tenth of a second."""
        ready, _, _ = zmq.select([self.dealer, self.stream], [], [], timeout=0.1)
        if ready:
            self.heard_at = time.monotonic()
        elif time.monotonic() - self.heard_at > SILENCE_SECONDS:
            raise AnswerError("The broker does not answer.")
        # The header is the last frame, since on the stream the topic comes before it.
        messages = [msgpack.unpackb(socket.recv_multipart()[-1])["message"] for socket in ready]
        for message in messages:
            if message["type"] == "refused":
                raise AnswerError(message["failure"]["message"])
            if message["type"] == "forgotten":
                raise AnswerError("The connection to the broker was lost.")
        return messages

    def greet(self) -> None:
        """Return once the stream is known to work."""
        topic = secrets.token_bytes(24)
        while True:
            self.stream.subscribe(topic)
            self.send({"type": "hello", "topic": topic})
            if any(message["type"] == "welcome" for message in self.receive()):
                return
            self.stream.unsubscribe(topic)


def events(connection: Connection) -> Iterator[Message]:
    """Yield the request's events in order, each once, whatever the stream drops."""
    received = acknowledged = 0
    acknowledged_at = time.monotonic()
    is_replaying = False
    while True:
        has_gap = False
        for message in connection.receive():
            if message["type"] == "acked":
                is_replaying = False
            for event in message.get("replayed", [message]):
                if event.get("index") == received:
                    received += 1
                    yield event
                elif event.get("index", 0) > received:
                    has_gap = True

        is_due = time.monotonic() - acknowledged_at > ACK_SECONDS
        is_silent = is_due and received == acknowledged  # a lost last event leaves no gap to notice
        wants_replay = is_silent or (has_gap and not is_replaying)
        if is_due or wants_replay or received - acknowledged >= ACK_EVENTS:
            replay = [REQUEST_ID] if wants_replay else []
            connection.send({"type": "ack", "received": {REQUEST_ID: received}, "replay": replay})
            acknowledged = received
            acknowledged_at = time.monotonic()
            is_replaying = wants_replay


def answer(connection: Connection, question: str) -> Iterator[str]:
    connection.greet()
    connection.send(
        {"type": "submit", "id": REQUEST_ID, "options": {"max_tokens": 128, "temperature": 0.0}},
        {"prompt": [{"role": "user", "content": question}], "form": {"is_chat": True}},
    )
    for event in events(connection):
        if event["type"] == "failed":
            raise AnswerError(event["failure"]["message"])
        yield event.get("text", "")
        if event["type"] == "finished":
            return


def main() -> None:
    question = " ".join(sys.argv[1:]) or "Why is the sky blue?"
    context = zmq.Context()
    try:
        connection = Connection(context, os.environ.get("SHARDCTL_BROKER", "127.0.0.1:7700"))
        for text in answer(connection, question):
            print(text, end="", flush=True)
        print()
    except AnswerError as error:
        sys.exit(f"Error: {error}")
    finally:
        context.destroy(linger=0)  # the broker frees a client's requests when its connection ends


if __name__ == "__main__":
    main()
