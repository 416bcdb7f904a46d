"""From the metadata and the tensors of a GGUF file to a manifest in transformers' terms."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from msgspec.structs import replace

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture, layer_of, shortest
from shardctl.shared.checkpoint.gguf.architectures import architectures
from shardctl.shared.checkpoint.gguf.header import Header
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.tensor_finder import TensorFinder, TensorSlice
from shardctl.shared.checkpoint.tensors import TensorInfo
from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.families import read_architecture
from shardctl.shared.models.spec import Source
from shardctl.shared.models.tensors import TensorSpec, WeightSpec

_MAX_FACTORS = 4096


def translate(source: Source, header: Header, read: Callable[[TensorInfo], bytes]) -> Manifest:
    """Raises, with the cause, unless the file has just the tensors that its metadata calls for."""
    where = source.location
    kind = _architecture_of(where, header.metadata)

    def read_factors(name: str) -> list[float]:
        info = header.tensors[name]
        if info.dtype != "F32" or not 0 < math.prod(info.shape) <= _MAX_FACTORS:
            raise ValueError(f"its {name} is no short list of F32")
        return [shortest(factor) for factor in np.frombuffer(read(info), "<f4").tolist()]

    with header_errors(where):
        model = kind(header.metadata, header.tensors, read_factors)
        model.check()
        config = model.config()
        weights = model.weights()
        architecture = read_architecture(config)

    gguf_names = {renamed: name for name in weights if (renamed := model.name_in_family(name))}
    manifest = Manifest(source, config, {renamed: weights[name] for renamed, name in gguf_names.items()})
    if not architecture.delegated_to:  # or else only its engine knows its tensors
        manifest = replace(manifest, tensors=_used_tensors(manifest, architecture, gguf_names))
    for name in sorted(weights.keys() - {gguf_names[name] for name in manifest.tensors}):
        if layer_of(name)[1] not in model.spare_tensors:
            raise ModelError(f"{where} has the tensor {name:.80}, which is not supported in a {model.name} model.")
    return manifest


@contextmanager
def header_errors(where: str) -> Iterator[None]:
    """Name the file in whatever is wrong with its settings."""
    try:
        yield
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ModelError(f"The header of {where} is not valid: {error}.") from None
    except ModelError as error:  # the families take every config for a file of that name
        message = str(error).replace("its config.json", "its header").replace("config.json", f"The header of {where}")
        raise type(error)(message) from None


def _architecture_of(where: str, metadata: Mapping[str, Any]) -> type[GgufArchitecture]:
    name = str(metadata.get("general.architecture"))
    kind = metadata.get("general.type", "model")
    if kind == "adapter":
        raise ModelError(f"{where} is a LoRA adapter, not a model. Merge it into its base model, and name the result.")
    if kind == "mmproj" or name == "clip":
        raise ModelError(f"{where} is a vision projector (mmproj), not a model. Name the model's file beside it.")
    if kind != "model":
        raise ModelError(f"{where} is a GGUF file of the type {kind!r:.80}, not a model.")
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise ModelError(f"The weights of {where} are rotated by a Hadamard transform, which is not supported.")
    if name not in architectures():
        raise ModelError(
            f"{where} has the architecture {name!r:.80}, which is not supported. Supported from GGUF: "
            f"{', '.join(sorted(architectures()))}."
        )
    return architectures()[name]


def _used_tensors(
    manifest: Manifest, architecture: Architecture, gguf_names: Mapping[str, str]
) -> dict[str, TensorInfo]:
    """Those that the architecture calls for, with any axes of length 1 that GGUF drops."""
    where = manifest.source.location
    used = {}
    for layer, role, needed in _needed_tensors(manifest, architecture):
        if needed.tensor not in manifest.tensors:
            place = "" if layer is None else f" of layer {layer}"
            raise ModelError(f"{where} has no tensor for the {role}{place}, which its header calls for.")
        info = manifest.tensors[needed.tensor]
        is_vector = len(needed.shape) == 1
        if math.prod(info.shape) != math.prod(needed.shape) or not (is_vector or info.shape[-1] == needed.shape[-1]):
            raise ModelError(
                f"{gguf_names[needed.tensor]} in {where} has the shape {info.shape}, but its header calls for "
                f"{needed.shape}."
            )
        used[needed.tensor] = info if is_vector else replace(info, shape=needed.shape)
    return used


def _needed_tensors(manifest: Manifest, architecture: Architecture) -> Iterator[tuple[int | None, str, TensorSlice]]:
    """For each: its layer, what to call it in a message, and where it should be."""
    hidden = architecture.hidden
    tables = ["embedding", "head"] if architecture.has_head and not architecture.tied_head else ["embedding"]
    ends = [TensorSpec(role, (architecture.vocabulary, hidden)) for role in tables]
    if encoder := architecture.encoder_ends:
        weights = encoder.input_weights(hidden) | encoder.classifier_weights(hidden)
        ends += [each for weight in weights.values() for each in weight.tensors]
    else:
        ends.append(TensorSpec("final_norm", (hidden,)))
    # In GGUF one tensor holds all experts, so the first stands for them.
    in_layer = {
        layer: [each for weight in layer.weights(hidden).values() for each in weight.tensors if each.expert == 0]
        for layer in architecture.layer_list.distinct
    }
    for index, wanted in [(None, ends), *enumerate(in_layer[layer] for layer in architecture.layers)]:
        finder = TensorFinder(manifest, architecture, [WeightSpec(tuple(wanted))], index)
        for each in wanted:
            yield index, each.role + each.suffix, finder.locate(each)
