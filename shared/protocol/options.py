"""What a user may ask for, and the values that make sense. Client and broker check with the same rules."""

import math
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.dtypes import Dtype

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
MAX_NAMES = 8  # of one served model
# For a prompt that is only to be tokenized, and so need not fit the context.
MAX_COUNTED_TOKENS = 262_144
DEFAULT_KEEP_ALIVE_SECONDS = 300.0

Objective = Literal["latency", "throughput"]

# What a value must be, in words and as a test.
_Rule = tuple[str, Callable[[Any], bool]]


class ServeOptions(Struct, frozen=True, omit_defaults=True):
    """A model that an operator wants served, and how. None leaves a choice to the broker."""

    name: str  # a Hub id or a folder, and unless it has `names`, the id that clients use
    revision: str | None = None
    dtype: Dtype | Literal["auto"] = "auto"
    context: int | None = None  # the most tokens in a prompt and its answer
    kv_tokens: int | None = None  # the size of the KV cache, for all requests
    stages: int | None = None
    tensor_parallel: int | None = None
    replicas: int | None = None
    optimize: Objective = "latency"
    draft: str = "auto"  # speculation: `auto` needs no second model, `off`, or the name of a draft model
    mmproj: str = "auto"  # the vision tower: `auto` is the checkpoint's own or the one beside it, `off`, or a file
    adapter: str | None = None  # a LoRA adapter in PEFT's format: a folder or a Hub id
    names: tuple[str, ...] = ()  # what clients call it, in place of `name`; the first is its id
    on_demand: bool = False  # it is placed at its first request, and gives way to others while it is idle
    keep_alive: float | None = (
        None  # with `on_demand`: the seconds that it stays after its last request; -1 is no limit
    )

    @property
    def id(self) -> str:
        """What it is listed as. No two served models have the same."""
        return self.names[0] if self.names else self.name

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in ("auto", "off") else self.draft

    @property
    def keep_alive_seconds(self) -> float:
        return DEFAULT_KEEP_ALIVE_SECONDS if self.keep_alive is None else self.keep_alive

    def check(self) -> None:
        _check(self, _SERVE_RULES)

    @property
    def arguments(self) -> list[str]:
        """The options that differ from their defaults, as the words of a command line."""
        defaults = ServeOptions(self.name)
        given = [option for option in self.__struct_fields__ if getattr(self, option) != getattr(defaults, option)]
        valued = [option for option in given if option not in ("names", "on_demand")]
        pairs = [(option.replace("_", "-"), getattr(self, option)) for option in valued]
        pairs += [("name", name) for name in self.names]
        words = [word for flag, value in pairs for word in (f"--{flag}", str(value))]
        return [*words, "--on-demand"] if self.on_demand else words

    @property
    def flags(self) -> str:
        return " ".join(self.arguments)


class Options(Struct, frozen=True, omit_defaults=True):
    """The settings of one request: its model, sampling, stops and caching. None leaves a choice to the broker."""

    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_window: int | None = None  # the penalties count this many of the latest tokens, of prompt and answer alike
    logit_bias: tuple[tuple[int, float], ...] = ()
    top_logprobs: int = 0
    echo: bool = False  # score and report the prompt's own tokens first
    spell: bool = False  # send each token's bytes in its event
    ignore_eos: bool = False
    prefix_cache: bool = True
    kv_cache: bool = True
    speculate: bool = True  # False gives the same answer, without drafts
    embed: bool = False  # give the prompt's vector or, with a query, its score, and no tokens
    truncate: bool = False  # with `embed`, cut a text that is longer than the context, which is otherwise refused
    keep_alive: float | None = None  # for an on-demand model, in place of its own, until it is idle again
    as_examples: bool = False  # also tokenize a chat's answers, or a text's completion, as examples to train on

    @property
    def is_preload(self) -> bool:
        """Whether it computes nothing, and only waits for an on-demand model to be placed."""
        return self.max_tokens == 0 and not (self.echo or self.embed) and bool(self.keep_alive)

    def check(self) -> None:
        _check(self, _OPTION_RULES)


_COUNT: _Rule = ("between 0 and 2,147,483,647", lambda value: 0 <= value < 2**31)
_POSITIVE_COUNT: _Rule = ("between 1 and 2,147,483,647", lambda value: 1 <= value < 2**31)
_PENALTY: _Rule = ("between -2 and 2", lambda value: -2 <= value <= 2)
_KEEP_ALIVE: _Rule = ("a number of seconds, or -1 for no limit", math.isfinite)

_SERVE_RULES: dict[str, _Rule] = {
    "name": ("a Hub id or a folder", bool),
    "dtype": ("auto, f32, f16, bf16, q8 or q4", lambda value: value in ("auto", "f32", "f16", "bf16", "q8", "q4")),
    "context": ("at least 2", lambda value: value >= 2),
    "kv_tokens": _POSITIVE_COUNT,
    "stages": _POSITIVE_COUNT,
    "tensor_parallel": _POSITIVE_COUNT,
    "replicas": _POSITIVE_COUNT,
    "optimize": ("latency or throughput", lambda value: value in ("latency", "throughput")),
    "draft": ("auto, off or a model", bool),
    "mmproj": ("auto, off or a GGUF file", bool),
    "adapter": ("a folder or a Hub id", bool),
    "keep_alive": _KEEP_ALIVE,
    "names": (
        f"at most {MAX_NAMES} names of 1 to 200 printable characters",
        lambda names: len(names) <= MAX_NAMES and all(0 < len(name) <= 200 and name.isprintable() for name in names),
    ),
}

_OPTION_RULES: dict[str, _Rule] = {
    "max_tokens": _COUNT,
    "temperature": ("between 0 and 100", lambda value: 0 <= value <= 100),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "top_k": _COUNT,
    "min_p": ("between 0 and 1", lambda value: 0 <= value <= 1),
    "seed": ("a signed 64-bit integer", lambda value: -(2**63) <= value < 2**63),
    "stop": (
        f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
        lambda stops: len(stops) <= MAX_STOP_STRINGS and all(0 < len(stop) <= MAX_STOP_LENGTH for stop in stops),
    ),
    "repetition_penalty": ("between 0.01 and 100", lambda value: 0.01 <= value <= 100),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "penalty_window": _COUNT,
    "logit_bias": (
        f"at most {MAX_BIASED_TOKENS:,} token ids, each with a bias between -100 and 100",
        lambda pairs: (
            len(pairs) <= MAX_BIASED_TOKENS
            and all(0 <= token < 2**31 and math.fabs(bias) <= 100 for token, bias in pairs)
        ),
    ),
    "keep_alive": _KEEP_ALIVE,
    "top_logprobs": (f"between 0 and {MAX_TOP_LOGPROBS}", lambda value: 0 <= value <= MAX_TOP_LOGPROBS),
}


def _check(values: Struct, rules: dict[str, _Rule]) -> None:
    for name, (wanted, holds) in rules.items():
        value = getattr(values, name)
        if value is not None and not holds(value):
            raise InvalidRequestError(f"{name} must be {wanted}, not {value!r:.80}.")
