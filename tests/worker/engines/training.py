"""Shards of one model with an adapter that is being trained, chained in this process."""

import itertools

import numpy as np

from shardctl.shared.models.training import TrainingSpec
from shardctl.worker.training.adapter_state import AdapterState
from shardctl.worker.training.backprop import PackedExamples
from shardctl.worker.weights.checkpoint import Checkpoint
from tests.reference.training_case import ALPHA, RANK, adapter_matrix
from tests.worker.engines.pipeline import load

TRAINING_SPEC = TrainingSpec(RANK, ALPHA, micro_batch_tokens=160)


def packed(examples):
    tokens, targets = zip(*examples, strict=True)
    return PackedExamples([len(each) for each in tokens], np.concatenate(tokens), np.concatenate(targets))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


class TrainingPipeline:
    """The engines take turns with the stages. The adapter is that of the references."""

    def __init__(self, model, cuts=(), engines=("cpu",), training=TRAINING_SPEC, pause=lambda: None, threads=1):
        manifest = Checkpoint(model.source, lambda _: None).manifest
        edges = itertools.pairwise([0, *cuts, model.architecture.layer_count])
        self.shards = [load(model, *edge, engine, threads) for edge, engine in zip(edges, itertools.cycle(engines))]
        self.stages = []
        self.values = {}  # by PEFT's names
        self.gradients = {}
        for shard in self.shards:
            adapter = AdapterState(shard.spec, manifest, training).pairs
            for pair in itertools.chain(*adapter.values()):
                for letter, values, gradient in (("A", pair.a, pair.a_gradient), ("B", pair.b, pair.b_gradient)):
                    name = f"{pair.module.path}.lora_{letter}.weight"
                    self.values[name] = values
                    self.gradients[name] = gradient
            self.stages.append(shard.backprop(training, adapter, pause))
        # Only now, since the optimiser too changes them after an engine has been given them.
        for name, values in self.values.items():
            values[:] = adapter_matrix(name, values.shape)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in (*self.stages, *self.shards):
            each.close()

    def forward(self, examples, is_training=True):
        """Return the loss, and each stage's tape."""
        hidden, tapes = None, []
        for stage in self.stages:
            result = stage.forward(packed(examples), hidden, is_training)
            hidden = None if result.hidden is None else np.array(result.hidden)
            tapes.append(result.tape)
        return result.loss, tapes

    def train(self, *micro_batches):
        """Return the summed loss. As on a worker the last stage goes back at once; the others hold all in flight."""
        total, in_flight = 0.0, []
        for examples in micro_batches:
            loss, tapes = self.forward(examples)
            total += loss
            in_flight.append((tapes, _copy(self.stages[-1].backward(tapes.pop(), None))))
        for tapes, gradient in in_flight:
            for stage in reversed(self.stages[:-1]):
                gradient = _copy(stage.backward(tapes.pop(), gradient))
            assert gradient is None
        return total


def _copy(gradient):
    return None if gradient is None else np.array(gradient)
