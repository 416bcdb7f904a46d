"""A toy job: each layer multiplies by one trained number, and the loss is a squared error."""

import math
import struct
from array import array

import msgspec
import numpy as np

from shardctl.shared.protocol import training as t
from shardctl.shared.protocol.messages import Refused, Train
from shardctl.worker.core.trainer import TaskResult
from tests.simulator.engine import MisuseError
from tests.simulator.model import LAYERS, POISON

LEARNING_RATE = 0.01
MAX_NORM = 5.0


class ToyTrainer:
    """The core's `Trainer`. It descends the gradient, without moments."""

    def __init__(self, spec, prepare, pause):
        self.is_closed = False
        self._spec = spec
        self._in_flight = prepare.in_flight
        self._weights = {layer: first_weight(layer) for layer in range(spec.start, spec.end)}
        self._gradients = dict.fromkeys(self._weights, 0.0)
        self._outputs = {}

    def run(self, work, payload):
        match work:
            case t.Forward():
                return self._forward(work, np.frombuffer(payload))
            case t.Backward(number):
                return TaskResult(payload=self._backward(self._outputs.pop(number), np.frombuffer(payload)))
            case t.MeasureGradients():
                return TaskResult(sum(gradient**2 for gradient in self._gradients.values()))
            case t.ApplyGradients(update, scale):
                if self._outputs:
                    raise MisuseError("an update while a micro-batch has yet to come back")
                for layer, gradient in self._gradients.items():
                    self._weights[layer] -= update.learning_rate * scale * gradient if update else 0
                    self._gradients[layer] = 0.0
            case t.PutState(layer):
                (self._weights[layer],) = struct.unpack("d", payload)
            case t.GetState(layer):
                return TaskResult(payload=struct.pack("d", self._weights[layer]))
        return TaskResult()

    def close(self):
        self.is_closed = True

    def _forward(self, work, hidden):
        tokens = np.array(array("i", work.batch.tokens), float)
        if self._spec.is_first:
            hidden = np.where(tokens == POISON, math.nan, tokens)
        output = hidden * math.prod(self._weights.values())
        if not self._spec.is_last:
            if work.is_training:
                self._outputs[work.number] = output
            if len(self._outputs) > self._in_flight:
                raise MisuseError("more micro-batches are in flight than were planned")
            return TaskResult(payload=output.tobytes())
        targets = np.array(array("i", work.batch.targets))
        errors = np.where(targets == t.NO_TARGET, 0, output - targets)
        return TaskResult(float(errors @ errors), self._backward(output, 2 * errors) if work.is_training else b"")

    def _backward(self, output, gradient):
        for layer, weight in self._weights.items():
            self._gradients[layer] += float(gradient @ output) / weight
        return (gradient * math.prod(self._weights.values())).tobytes()


def first_weight(layer):
    return 1 + layer / 50


def batches_of(step, count=8):
    """Each has two examples, and a row without a target."""
    rows = [[1 + (step + number + row) % 5 for row in range(4)] for number in range(count)]
    return [micro_batch(tokens, [t.NO_TARGET, *tokens[1:]]) for tokens in rows]


def micro_batch(tokens, targets):
    return t.MicroBatch((1, len(tokens) - 1), array("i", tokens).tobytes(), array("i", targets).tobytes())


def expected_losses(steps):
    """Computed directly, in one place."""
    weights = np.array([first_weight(layer) for layer in range(LAYERS)])
    losses = []
    for step in range(steps):
        tokens = np.array([array("i", batch.tokens)[1:] for batch in batches_of(step)]).ravel()
        errors = tokens * weights.prod() - tokens
        losses.append(errors @ errors)
        gradients = np.mean(2 * errors * tokens) * weights.prod() / weights
        weights -= LEARNING_RATE * gradients * min(1, MAX_NORM / np.linalg.norm(gradients))
    return losses


class Job:
    """Makes one call at a time on a client's connection, and waits for its answer."""

    def __init__(self, cluster):
        self.client = cluster.start_client()
        self._cluster = cluster
        self._calls = 0
        cluster.finish(self.client.status())

    def send(self, call, payload=b""):
        self._calls += 1
        self.client.line.send(Train(f"train-{self._calls}", call), payload)

    def result(self, within=120.0):
        id, replies = f"train-{self._calls}", self.client.replies
        self._cluster.run_until(lambda: id in replies, within, "the answer to a call")
        if isinstance(replies[id], Refused):
            raise replies[id].failure.error()
        return replies[id].result

    def call(self, call, payload=b""):
        self.send(call, payload)
        return self.result()

    def start_step(self, step, batches=None):
        call = t.TrainOn(t.Update(step + 1, LEARNING_RATE), MAX_NORM)
        self.send(call, msgspec.msgpack.encode(batches_of(step) if batches is None else batches))

    def step(self, step, batches=None):
        self.start_step(step, batches)
        return self.result().loss

    def save(self):
        return [self.call(t.GetState(layer, "adapter")).state for layer in range(LAYERS)]

    def restore(self, states):
        for layer, state in enumerate(states):
            self.call(t.PutState(layer, "adapter"), state)
