"""A proxy between a client and a broker, which notes messages and can lose some."""

import zmq

from tests.compatibility.wire import Message, RawBroker


class Tap(RawBroker):
    """A proxy that notes each message, for one client at a time.

    It passes an ack on only when the request is over, since the answer to an earlier one depends on timing.
    """

    def __init__(self, port, lost=(), forgets=False):
        super().__init__()
        self.connections = []
        self.is_request_over = False
        self._port = port
        self._lost = lost  # the numbers of the events that the client does not get
        self._forgets = forgets  # whether to pass the first ack on over a connection that the broker does not know
        self._peer = self._dealer = None
        self._stream = self.context.socket(zmq.SUB)
        self._stream.connect(f"tcp://127.0.0.1:{port + 1}")

    def poll(self):
        if self.router.poll(2):
            peer, *frames = self.router.recv_multipart()
            self._pass_to_broker(peer, Message("sent", frames))
        while self._stream.poll(0):
            topic, header = self._stream.recv_multipart()
            message = self._note(Message("published", [header]))
            self.is_request_over |= message.type in ("finished", "failed")
            if message.fields.get("index") not in self._lost:
                self.publisher.send_multipart([topic, header])
        while self._dealer and self._dealer.poll(0):
            message = self._note(Message("received", self._dealer.recv_multipart()))
            self.router.send_multipart([self._peer, *message.frames])

    def _pass_to_broker(self, peer, message):
        if peer != self._peer:
            self._peer = peer
            self._connect()
        if message.type == "hello":
            self._stream.subscribe(message.fields["topic"])
        elif message.type == "submit":
            self.is_request_over = False
        elif message.type == "ack":
            if not (self.is_request_over and message.fields["received"]):
                return
            if self._forgets:
                self._forgets, self._lost = False, ()
                self._connect()
        self._dealer.send_multipart(self._note(message).frames)

    def _connect(self):
        if self._dealer:
            self._dealer.close(linger=0)
        self._dealer = self.context.socket(zmq.DEALER)
        self._dealer.connect(f"tcp://127.0.0.1:{self._port}")
        self.connections.append([])

    def _note(self, message):
        noted = self.connections[-1]
        if message.type not in ("hello", "welcome") or message not in noted:
            noted.append(message)
        return message
