"""An adapter's tensors, paired up by the module that they adapt."""

import re
from typing import NamedTuple

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.peft.config import CONFIG_FILE, MERGE_ADVICE, read_config
from shardctl.shared.checkpoint.peft.modules import PEFT_PREFIX
from shardctl.shared.errors import ModelError

# The language model lies at another path in each multimodal class, and in each release of transformers.
_IN_A_LAYER = re.compile(
    r"(?P<path>(?:(?:base_model|model|language_model|text_model)\.)*layers\.(?P<layer>\d{1,9})\.(?P<module>.+))"
    r"\.lora_[AB]\.weight"
)
# What else an adapter may hold, by a pattern in the tensor's name.
_UNSUPPORTED = {
    r"vision|visual|audio|connector|multi_modal": "the vision or audio tower",
    r"lm_head": "the head",
    r"embed": "the embedding",
    r"\.experts\.": "the experts",
    r"lora_magnitude": "the magnitudes of DoRA",
    r"\.bias$": "a bias",
}


class StoredPair(NamedTuple):
    """The two matrices of one module."""

    a: str  # the name of the tensor of rank by inputs
    b: str  # and of outputs by rank
    rank: int
    inputs: int
    outputs: int
    scale: float


def read_pairs(adapter: Manifest) -> dict[int, dict[str, StoredPair]]:
    """By layer, and then by the module's name within it. Raises if any tensor is not of such a pair."""
    location = adapter.source.location
    config = read_config(adapter.config, location)
    if not adapter.tensors:
        raise ModelError(f"The adapter {location} holds no tensors.")
    pairs: dict[int, dict[str, StoredPair]] = {}
    for name in adapter.tensors:
        match = _match(name, location)
        a, b = (f"{match['path']}.lora_{half}.weight" for half in "AB")
        for half in (a, b):
            if half not in adapter.tensors:
                raise ModelError(f"The adapter {location} has {name}, but no {half}.")
        module = match["path"].removeprefix(PEFT_PREFIX)
        rank = config.rank(module)
        a_shape, b_shape = adapter.tensors[a].shape, adapter.tensors[b].shape
        if a_shape[:-1] != (rank,) or b_shape[1:] != (rank,) or 0 in (*a_shape, *b_shape):
            raise ModelError(
                f"The adapter {location} has matrices of {a_shape} and {b_shape} for {module}, but its {CONFIG_FILE} "
                f"calls for rank {rank}."
            )
        pair = StoredPair(a, b, rank, inputs=a_shape[1], outputs=b_shape[0], scale=config.scale(module))
        if pairs.setdefault(int(match["layer"]), {}).setdefault(match["module"], pair) != pair:
            raise ModelError(f"The adapter {location} adapts {match['module']} of layer {match['layer']} twice.")
    return pairs


def _match(tensor: str, location: str) -> re.Match[str]:
    part = next((part for pattern, part in _UNSUPPORTED.items() if re.search(pattern, tensor)), None)
    match = _IN_A_LAYER.fullmatch(tensor)
    if match and not part:
        return match
    raise ModelError(
        f"The adapter {location} changes {part or 'more than the projections of layers'} ({tensor:.160}), which is "
        f"not supported. {MERGE_ADVICE}"
    )
