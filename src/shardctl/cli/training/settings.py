"""The settings that decide what a job learns: as flags, and as a checkpoint keeps them."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated

from msgspec import Struct
from msgspec.structs import replace

from shardctl.cli.documents import DEFAULT_WINDOW
from shardctl.cli.options import panel
from shardctl.shared.errors import InvalidRequestError

_DEFAULT_EPOCHS = 3
# A few examples are not learnt in the handful of steps that so many epochs of them make.
_LEAST_DEFAULT_STEPS = 40
_MOST_DEFAULT_WARMUP_STEPS = 100

_learning = panel("Learning")


class TrainingSettings(Struct, frozen=True):
    """Each is named as its flag is. None stands for a default that depends on the data or the model."""

    batch_size: int = 8
    learning_rate: float = 3e-4
    rank: int = 16
    alpha: float | None = None
    modules: tuple[str, ...] = ()
    max_length: int | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.0
    max_gradient_norm: float = 1.0
    seed: int = 0
    raw: bool = False

    @property
    def lora_alpha(self) -> float:
        return 2.0 * self.rank if self.alpha is None else self.alpha

    def length_within(self, context: int) -> int:
        length = self.max_length or min(context, DEFAULT_WINDOW)
        if length > context:
            raise InvalidRequestError(f"--max-length is {length:,}, and the context holds {context:,}.")
        return length

    def with_defaults(self, context: int, steps: int) -> "TrainingSettings":
        """Settle them, so that a resumed job has the same."""
        warmup_steps = min(steps // 10, _MOST_DEFAULT_WARMUP_STEPS) if self.warmup_steps is None else self.warmup_steps
        return replace(self, alpha=self.lora_alpha, max_length=self.length_within(context), warmup_steps=warmup_steps)

    def learning_rate_at(self, step: int, steps: int) -> float:
        """It rises in a line over the warm-up, and then falls in one, to reach zero just after the last step."""
        warmup = self.warmup_steps or 0
        share = step / warmup if step <= warmup else (steps + 1 - step) / (steps - warmup)
        return self.learning_rate * share


_DEFAULTS = TrainingSettings()


@dataclass(frozen=True)
class LearningOptions:
    """The flags that say what and how long to learn. `--resume` takes those that are None from the checkpoint."""

    steps: Annotated[int | None, _learning("Steps of the optimiser.", min=1, max=10**9)] = None
    epochs: Annotated[
        float | None,
        _learning(f"Passes over the file; by default {_DEFAULT_EPOCHS}, and at least {_LEAST_DEFAULT_STEPS} steps."),
    ] = None
    batch_size: Annotated[
        int | None, _learning(f"Examples in a step; by default {_DEFAULTS.batch_size}.", min=1, max=4096)
    ] = None
    learning_rate: Annotated[
        float | None, _learning(f"AdamW's, at its peak; by default {_DEFAULTS.learning_rate}.")
    ] = None
    rank: Annotated[int | None, _learning(f"The adapter's rank; by default {_DEFAULTS.rank}.", min=1, max=4096)] = None
    alpha: Annotated[float | None, _learning("The adapter is scaled by alpha / rank; by default twice the rank.")] = (
        None
    )
    modules: Annotated[
        str | None, _learning("The matrices to adapt, like q_proj,v_proj; by default all in every layer.")
    ] = None
    max_length: Annotated[
        int | None,
        _learning(f"The most tokens in an example; by default the context, up to {DEFAULT_WINDOW}.", min=2),
    ] = None
    warmup_steps: Annotated[
        int | None,
        _learning(f"Steps of rising learning rate; by default a tenth, up to {_MOST_DEFAULT_WARMUP_STEPS}.", min=0),
    ] = None
    weight_decay: Annotated[float | None, _learning("AdamW's; by default 0.")] = None
    max_gradient_norm: Annotated[float | None, _learning("Larger gradients are scaled to this; by default 1.")] = None
    seed: Annotated[
        int | None, _learning("Of the first values and the order of examples; by default 0.", min=0, max=2**63 - 1)
    ] = None
    raw: Annotated[
        bool | None, _learning('Join a "prompt" and its "completion" as they are, without the chat template.', "--raw")
    ] = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise InvalidRequestError("Give --steps or --epochs, not both.")
        for name in ("epochs", "learning_rate", "alpha", "max_gradient_norm"):
            value = getattr(self, name)
            if value is not None and not 0 < value <= 1e30:
                raise InvalidRequestError(f"{_flag(name)} must be above 0 and at most 1e30, not {value:g}.")
        if self.weight_decay is not None and not 0 <= self.weight_decay < math.inf:
            raise InvalidRequestError(f"--weight-decay must be 0 or more, not {self.weight_decay:g}.")

    def settings(self, saved: TrainingSettings | None) -> TrainingSettings:
        """Those of a new job, or the `saved` ones, which no flag may contradict."""
        fields = TrainingSettings.__struct_fields__
        given = {name: value for name, value in asdict(self).items() if value is not None and name in fields}
        if self.modules is not None:
            given["modules"] = tuple(sorted(set(self.modules.replace(",", " ").split()) - {"all-linear"}))
        if saved is None:
            return TrainingSettings(**given)
        for name, value in given.items():
            if value != getattr(saved, name):
                raise InvalidRequestError(
                    f"The checkpoint was trained with {_flag(name)} {_spell(getattr(saved, name))}, not "
                    f"{_spell(value)}. Leave that option out, or start again with --overwrite."
                )
        return saved

    def step_count(self, steps_per_epoch: float, saved: int | None) -> int:
        if self.steps is not None:
            return self.steps
        if self.epochs is not None:
            return min(math.ceil(self.epochs * steps_per_epoch), 10**9)
        return saved or max(math.ceil(_DEFAULT_EPOCHS * steps_per_epoch), _LEAST_DEFAULT_STEPS)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _spell(value: object) -> str:
    match value:
        case bool():
            return "on" if value else "off"
        case tuple():
            return ",".join(value) or "all-linear"
    return str(value)
