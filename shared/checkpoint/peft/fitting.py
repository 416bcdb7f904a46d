"""Whether an adapter fits a base model, and what it then takes of memory."""

import logging
import re
from collections import Counter
from collections.abc import Mapping

from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.peft.config import MERGE_ADVICE, LoraConfig, read_config
from shardctl.shared.checkpoint.peft.modules import KEY_UP, VALUE_UP, AdaptableModule, layer_modules
from shardctl.shared.checkpoint.peft.pairs import StoredPair, read_pairs
from shardctl.shared.errors import ModelError
from shardctl.shared.models.adapter import Adapter
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.blocks import Attention
from shardctl.shared.models.footprint import FLOAT32_BYTES

log = logging.getLogger(__name__)

# An engine may pad a rank to a multiple of this.
_RANK_UNIT = 16


def check_adaptable(architecture: Architecture) -> None:
    if architecture.is_encoder or architecture.delegated_to:
        raise ModelError(f"An adapter on a {architecture.family} model is not supported. {MERGE_ADVICE}")


def fit_adapter(adapter: Manifest, base: Manifest) -> Adapter:
    """Raises, with the cause, if its tensors show that it was made for another model."""
    source = adapter.source
    architecture = base.architecture()
    config = read_config(adapter.config, source.location)
    pairs = read_pairs(adapter)
    modules = [layer_modules(architecture, base.config, layer) for layer in range(architecture.layer_count)]
    stated_base = config.base_model_name_or_path
    if misfit := _misfit(config, pairs, modules, architecture):
        hint = f" It names {stated_base:.200} as its base." if stated_base else ""
        raise ModelError(f"The adapter {source.location} does not fit {base.source.location}: {misfit}.{hint}")
    if _bare_name(stated_base.rstrip("/").rpartition("/")[2]) not in _bare_name(base.source.location):
        # A copy or a conversion may have any name, so this proves nothing.
        log.warning(
            "The adapter %s names %.200s as its base. It gives poor answers if %s has other weights.",
            source.location,
            stated_base,
            base.source.location,
        )
    sizes = (_layer_bytes(pairs.get(layer, {}), own) for layer, own in enumerate(modules))
    return Adapter(source.location, source.version, source.is_folder, tuple(sizes))


def _misfit(
    config: LoraConfig,
    pairs: Mapping[int, Mapping[str, StoredPair]],
    modules: list[dict[str, AdaptableModule]],
    architecture: Architecture,
) -> str | None:
    layers = max(pairs) + 1
    if layers > len(modules):
        return f"it adapts layer {layers - 1}, and the model has {len(modules)} layers"
    for layer, own in pairs.items():
        for name, pair in own.items():
            module = modules[layer].get(name)
            if module is None and not _is_never_used(name, architecture, layer):
                return f"it adapts {name:.80} in layer {layer}, where the model has only {', '.join(modules[layer])}"
            if module and (pair.outputs, pair.inputs) != (module.outputs, module.inputs):
                return (
                    f"it takes {name} in layer {layer} for a matrix of {pair.outputs} by {pair.inputs}, and the "
                    f"model's is {module.outputs} by {module.inputs}"
                )
    adapted = {name for own in pairs.values() for name in own}
    if config.targets_every_layer and any(adapted & later.keys() for later in modules[layers:]):
        return f"it was made for {layers} layers, and the model has {len(modules)}"
    return None


def _is_never_used(module: str, architecture: Architecture, layer: int) -> bool:
    """A layer that reads another's KV cache has these in some releases of transformers."""
    mixer = architecture.layers[layer].mixer
    shares_cache = isinstance(mixer, Attention) and mixer.kv_layer is not None
    return shares_cache and module in ("self_attn.k_proj", "self_attn.v_proj")


def _layer_bytes(pairs: Mapping[str, StoredPair], modules: Mapping[str, AdaptableModule]) -> int:
    """Modules that share a matrix are stacked, so each of its outputs has a weight for the ranks of them all."""
    ranks: Counter[str] = Counter()
    sides: Counter[str] = Counter()  # the inputs and the outputs of each matrix, added up
    for name, module in modules.items():
        for weight in {part.weight for part in module.parts}:
            ranks[weight] += pairs[name].rank if name in pairs else 0
        for part in module.parts:
            has_own_inputs = part.first_row == 0 or part.weight in (KEY_UP, VALUE_UP)
            sides[part.weight] += len(part.rows) + (module.inputs if has_own_inputs else 0)
    return FLOAT32_BYTES * sum(-(-rank // _RANK_UNIT) * _RANK_UNIT * sides[weight] for weight, rank in ranks.items())


def _bare_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
