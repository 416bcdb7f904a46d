"""A shard's part of an adapter that is being trained, with the state of AdamW."""

import math
import zlib

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.models.training import TrainingSpec
from shardctl.shared.protocol.training import StatePart, Update
from shardctl.worker.training.backprop import Floats, LoraPair
from shardctl.worker.weights.lora import AdaptableModule, adaptable_modules

_FIRST_DECAY = 0.9
_SECOND_DECAY = 0.999
_EPSILON = 1e-8


class Parameter:
    """One matrix that is trained."""

    def __init__(self, values: Floats) -> None:
        self.values = values
        self.gradient = np.zeros_like(values)
        self._first_moment = np.zeros_like(values)
        self._second_moment = np.zeros_like(values)

    def part(self, name: StatePart) -> Floats:
        return {"adapter": self.values, "first_moment": self._first_moment, "second_moment": self._second_moment}[name]

    def update(self, update: Update, gradient_scale: float) -> None:
        """One step of AdamW."""
        gradient = gradient_scale * self.gradient
        self._first_moment += (1 - _FIRST_DECAY) * (gradient - self._first_moment)
        self._second_moment += (1 - _SECOND_DECAY) * (gradient * gradient - self._second_moment)
        mean = self._first_moment / (1 - _FIRST_DECAY**update.number)
        deviation = np.sqrt(self._second_moment / (1 - _SECOND_DECAY**update.number))
        self.values *= 1 - update.learning_rate * update.weight_decay
        self.values -= update.learning_rate * mean / (deviation + _EPSILON)


class AdapterState:
    """The trained matrices of a shard's layers. As in PEFT, each `A` begins at random and each `B` at zero."""

    def __init__(self, spec: ShardSpec, manifest: Manifest, training: TrainingSpec) -> None:
        self.pairs: dict[int, list[LoraPair]] = {}  # by layer
        self._parameters: dict[int, dict[str, Parameter]] = {}  # by layer, and then by PEFT's name
        for layer in range(spec.start, spec.end):
            self.pairs[layer] = []
            self._parameters[layer] = {}
            for name, module in adaptable_modules(spec, manifest, layer).items():
                if not training.modules or name.rpartition(".")[2] in training.modules:
                    random = np.random.default_rng([training.seed, layer, zlib.crc32(name.encode())])
                    self._add(layer, module, training.rank, random)

    def squared_gradient_norm(self) -> float:
        return math.fsum(float(np.square(each.gradient, dtype=np.float64).sum()) for each in self._all())

    def apply_gradients(self, update: Update | None, scale: float) -> None:
        for parameter in self._all():
            if update:
                parameter.update(update, scale)
            parameter.gradient.fill(0)

    def save(self, layer: int, part: StatePart) -> bytes:
        return safetensors.numpy.save({name: each.part(part) for name, each in self._parameters[layer].items()})

    def restore(self, layer: int, part: StatePart, file: bytes) -> None:
        try:
            saved = safetensors.numpy.load(file)
        except SafetensorError as error:
            raise InvalidRequestError(f"The saved state of layer {layer} cannot be read: {error}.") from None
        own = {name: each.part(part) for name, each in self._parameters[layer].items()}
        if {name: each.shape for name, each in saved.items()} != {name: each.shape for name, each in own.items()}:
            raise InvalidRequestError(f"The saved state of layer {layer} is of another model, rank or set of modules.")
        for name, values in own.items():
            values[:] = saved[name]

    def _add(self, layer: int, module: AdaptableModule, rank: int, random: np.random.Generator) -> None:
        bound = 1 / math.sqrt(module.inputs)
        a = Parameter(random.uniform(-bound, bound, (rank, module.inputs)).astype(np.float32))
        b = Parameter(np.zeros((module.outputs, rank), np.float32))
        self._parameters[layer] |= {f"{module.path}.lora_A.weight": a, f"{module.path}.lora_B.weight": b}
        self.pairs[layer].append(LoraPair(module, a.values, b.values, a.gradient, b.gradient))

    def _all(self) -> list[Parameter]:
        return [parameter for layer in self._parameters.values() for parameter in layer.values()]
