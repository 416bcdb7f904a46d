"""How a request is sampled where it does not say: as its checkpoint recommends, or else as shardctl does."""

import logging
import secrets
from collections.abc import Mapping
from typing import Any

import msgspec

from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.options import Options
from shardctl.shared.protocol.steps import Sampling

log = logging.getLogger(__name__)

# The options that a checkpoint may recommend, each with its value if it does not.
_FALLBACKS = {"temperature": 0.7, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class SamplingDefaults:
    """One model's values for the sampling options that a request leaves out."""

    def __init__(self, model_name: str, generation_config: Mapping[str, Any]) -> None:
        self._values: dict[str, Any] = dict(_FALLBACKS)
        for name in _FALLBACKS:
            stated = generation_config.get(name)
            if stated is None:
                continue
            try:
                self._values[name] = _checked(name, stated)
            except (msgspec.ValidationError, InvalidRequestError) as error:
                log.warning("the %s that %s recommends is ignored: %s", name, model_name, error)
        if generation_config.get("do_sample") is False:
            self._values["temperature"] = 0.0

    def sampling_for(self, options: Options) -> Sampling:
        given = {name: getattr(options, name) for name in self._values if getattr(options, name) is not None}
        return Sampling(
            **(self._values | given),
            seed=secrets.randbits(31) if options.seed is None else options.seed,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            penalty_window=options.penalty_window,
            logit_bias=options.logit_bias,
        )


def _checked(name: str, value: object) -> object:
    """Hold a value to the rules for a request's. A whole number may be written as 20.0."""
    options = msgspec.convert({name: value}, Options, strict=False)
    options.check()
    return getattr(options, name)
