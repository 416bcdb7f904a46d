"""How a checkpoint's matrices are stored, and from that how a model is served if no --dtype converts them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch

from shardctl.shared.checkpoint.encodings import encodings, find_encoding
from shardctl.shared.checkpoint.encodings.base import Encoding, PackedEncoding
from shardctl.shared.checkpoint.encodings.floats import FloatEncoding
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.tensor_finder import TensorFinder, TensorSlice
from shardctl.shared.errors import ModelError
from shardctl.shared.models.architecture import Architecture
from shardctl.shared.models.config import Config
from shardctl.shared.models.dtypes import BYTES_PER_WEIGHT, Dtype, is_dtype
from shardctl.shared.models.families import families
from shardctl.shared.models.footprint import Footprint, HeldFormat, Widening, weight_totals
from shardctl.shared.models.layers import Layer
from shardctl.shared.models.tensor_parallel import WHOLE
from shardctl.shared.models.tensors import TensorSpec, WeightSpec

_CONFIG_DTYPES = {"float32": "F32", "float16": "F16"}
_MLX_TYPE = "U32"


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of one role in one layer, those of all experts together."""

    layer: int | None  # None for the embedding and the head
    role: str
    weights: int
    stored_type: str
    encoding: Encoding
    is_transposed: bool = False

    @property
    def held_format(self) -> HeldFormat:
        format = self.encoding.default_format
        if not isinstance(format, PackedEncoding):
            return HeldFormat.of(format)
        if self.is_transposed:  # its blocks run the other way
            return HeldFormat.of(format.widened_format)
        return HeldFormat(format.name, format.bytes_per_weight, format.slice_unit, format.widened_format)


def find(manifest: Manifest, architecture: Architecture) -> list[StoredMatrix]:
    """Those that the text model runs with, but for the few that are always float32.

    For a manifest without tensors, they are as its config announces them.
    """
    if manifest.tensors:
        known = manifest.matrix_encodings()  # which raises if there is none
        if architecture.delegated_to:
            return _by_tensor(manifest, known)
    shape = architecture.vocabulary, architecture.hidden
    matrices: list[StoredMatrix] = []
    has_own_head = architecture.has_head and not architecture.tied_head
    for role in ("embedding", "head") if has_own_head else ("embedding",):
        matrices += _by_role(manifest, architecture, [WeightSpec((TensorSpec(role, shape),))], None)
    weights = {layer: _with_one_expert(layer, architecture.hidden) for layer in architecture.layer_list.distinct}
    for index, layer in enumerate(architecture.layers):
        matrices += _by_role(manifest, architecture, weights[layer], index)
    return matrices


def served_dtype(matrices: Sequence[StoredMatrix]) -> str:
    """The dtype that all are held in. If they differ, the name of the type that most have, a quantised one first."""
    formats = {matrix.encoding.default_format for matrix in matrices}
    if len(formats) == 1 and isinstance(only := formats.pop(), str):
        return only
    quantised = [matrix for matrix in matrices if not isinstance(matrix.encoding, FloatEncoding)]
    weights = Counter[str]()
    for matrix in quantised or matrices:
        name = matrix.encoding.served_dtype if isinstance(matrix.encoding, PackedEncoding) else matrix.stored_type
        weights[name] += matrix.weights
    return max(weights, key=weights.__getitem__)


def footprint(matrices: Sequence[StoredMatrix], architecture: Architecture) -> Footprint:
    tables: dict[str, HeldFormat] = {}
    layers: list[dict[str, HeldFormat]] = [{} for _ in architecture.layers]
    for matrix in matrices:
        formats = tables if matrix.layer is None else layers[matrix.layer]
        formats[matrix.role] = matrix.held_format
    return Footprint.of(tables["embedding"], tables.get("head", tables["embedding"]), layers)


def widenings(matrices: Sequence[StoredMatrix]) -> tuple[Widening, ...]:
    """The largest first."""
    weights = Counter[tuple[str, Dtype]]()
    stored_bytes = Counter[str]()
    for matrix in matrices:
        format = matrix.encoding.default_format
        if isinstance(format, str) and not isinstance(matrix.encoding, FloatEncoding):
            weights[matrix.stored_type, format] += matrix.weights
            stored_bytes[matrix.stored_type] += int(matrix.weights * matrix.encoding.bytes_per_weight)
    return tuple(
        Widening(stored_type, dtype, stored_bytes[stored_type], held_bytes=int(count * BYTES_PER_WEIGHT[dtype]))
        for (stored_type, dtype), count in weights.most_common()
    )


def delegated_footprint(manifest: Manifest, architecture: Architecture, dtype: str) -> Footprint:
    """For a family whose blocks do not tell all of its tensors: sizes such that the totals are the checkpoint's."""
    family = families()[architecture.family]
    in_layer = re.compile(re.escape(family.layer_prefix).replace(re.escape("{layer}"), r"(\d+)"))
    in_layers = embedding = head = 0.0
    for name, encoding in manifest.announced_encodings().items():
        size: float = manifest.tensors[name].size
        format = dtype if is_dtype(dtype) else encoding.default_format
        if isinstance(format, str):
            size *= BYTES_PER_WEIGHT[format] / encoding.bytes_per_weight
        if match := in_layer.match(name):
            in_layers += size if int(match[1]) < architecture.layer_count else 0
        elif name.startswith(family.model_tensors["head"]):
            head += size
        elif "layers." not in name:  # not one of a model that is stored beside it, such as a draft head
            embedding += size
    totals = [total for layer in architecture.layers for total in weight_totals(layer, architecture.hidden, WHOLE)]
    layer_weights = sum(total.weights for total in totals if not total.is_float32)
    table_weights = architecture.vocabulary * architecture.hidden
    return Footprint(
        embedding=HeldFormat("", embedding / table_weights),
        head=HeldFormat("", (embedding if architecture.tied_head else head or embedding) / table_weights),
        formats=(HeldFormat("", in_layers / layer_weights),),
    )


def _by_tensor(manifest: Manifest, of_matrices: set[Encoding]) -> list[StoredMatrix]:
    """For a family whose tensors have no known roles."""
    matrices = []
    for name, encoding in manifest.announced_encodings().items():
        tensor = manifest.tensors[name]
        if encoding in of_matrices and tensor.dtype in encoding.stored_types and len(tensor.shape) > 1:
            weights = int(tensor.size / encoding.bytes_per_weight)
            matrices.append(StoredMatrix(None, name, weights, tensor.dtype, encoding))
    return matrices


def _with_one_expert(layer: Layer, hidden: int) -> list[WeightSpec]:
    """Its rounded matrices. The first expert stands for all, of which a model may have tens of thousands."""
    return [
        replace(weight, tensors=tuple(tensor for tensor in weight.tensors if tensor.expert == 0))
        for weight in layer.weights(hidden).values()
        if weight.is_matrix and not weight.keep_float32
    ]


def _by_role(
    manifest: Manifest, architecture: Architecture, weights: list[WeightSpec], layer: int | None
) -> Iterator[StoredMatrix]:
    finder = TensorFinder(manifest, architecture, weights, layer)
    for tensor in (tensor for weight in weights for tensor in weight.tensors):
        found = finder.locate(tensor)
        stored_type, encoding = _stored(manifest, found) or _announced(manifest, found, is_in_layer=layer is not None)
        count = tensor.held_weights * (tensor.experts or 1)
        yield StoredMatrix(layer, tensor.role, count, stored_type, encoding, found.transposed)


def _stored(manifest: Manifest, found: TensorSlice) -> tuple[str, Encoding] | None:
    """None if it is missing or faulty, which the worker that needs it will say."""
    try:
        return manifest.find(found.tensor).dtype, manifest.encoding_of(found.tensor, found.shape)
    except ModelError:
        return None


def _announced(manifest: Manifest, found: TensorSlice, is_in_layer: bool) -> tuple[str, Encoding]:
    stored_type = _announced_type(manifest, found, is_in_layer)
    kind = find_encoding(stored_type, manifest.quantisation())
    assert kind
    return stored_type, kind.announced(stored_type, manifest.quantisation())


def _announced_type(manifest: Manifest, found: TensorSlice, is_in_layer: bool) -> str:
    """MLX quantises every matrix. Other methods leave out the embedding, the head, and the modules that they list."""
    settings = Config(manifest.quantisation())
    method = settings.optional("quant_method", str)
    if settings.values and not method:
        return _MLX_TYPE
    left_out = settings.optional("modules_to_not_convert", list[str]) or ()
    patterns = (module.replace("language_model.", "") for module in left_out)
    if method and is_in_layer and not any(fnmatch(f".{found.tensor}.", f"*.{pattern}.*") for pattern in patterns):
        return next(stored_type for other, stored_type in encodings() if other == method)
    config = Config(manifest.config | Config(manifest.config).section("text_config"))
    return _CONFIG_DTYPES.get(config.get("dtype", config.get("torch_dtype", "")), "BF16")
