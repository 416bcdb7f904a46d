"""What every shard checks before it changes anything, since an engine's kernels check nothing."""

from collections.abc import Container, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.footprint import FLOAT32_BYTES
from shardctl.shared.models.rope import ROPE_AXES
from shardctl.shared.models.spec import ShardSpec
from shardctl.shared.protocol.steps import PoolRequest, Span
from shardctl.worker.engines.common.pictures import PictureInputs, without_placeholders


def check_layers(spec: ShardSpec) -> None:
    layers = spec.model.architecture.layer_count
    if not 0 <= spec.start < spec.end <= layers:
        raise ValueError(f"A model of {layers} layers has no layers {spec.start} to {spec.end}.")
    if spec.start in spec.model.architecture.forbidden_cuts:
        raise ValueError(f"No shard may begin with layer {spec.start}: later layers read the cache of an earlier one.")


def check_step(spec: ShardSpec, spans: Sequence[Span], inputs: NDArray[Any], logit_rows: Sequence[int]) -> None:
    architecture = spec.model.architecture
    limits = spec.limits
    rows = sum(span.count for span in spans)
    if rows > limits.step_tokens:
        raise ValueError(f"A step may have {limits.step_tokens} tokens, not {rows}.")
    if len(logit_rows) > limits.sampled_rows:
        raise ValueError(f"A step may sample {limits.sampled_rows} rows, not {len(logit_rows)}.")
    dtype = np.int32 if spec.is_first else np.float32
    shape = (rows,) if spec.is_first else (rows, architecture.hidden)
    if inputs.dtype != dtype or inputs.shape != shape:
        raise ValueError(f"The step needs {dtype.__name__} inputs of shape {shape}, not {inputs.dtype} {inputs.shape}.")
    if not all(0 <= row < rows for row in logit_rows):
        raise ValueError(f"The step has {rows} rows, but logits are wanted for a row outside them.")


def check_pictures(spec: ShardSpec, spans: Sequence[Span], pictures: PictureInputs) -> None:
    if pictures.is_empty:
        return
    if spec.model.tower is None:
        raise ValueError("The step has pictures, but the model takes none.")
    span_ends = list(accumulate(span.count for span in spans))
    shape = (sum(span.count for span in spans), ROPE_AXES)
    if pictures.rope_positions is not None and pictures.rope_positions.shape != shape:
        raise ValueError(f"The step needs rope positions of shape {shape}, not {pictures.rope_positions.shape}.")
    end = 0
    for tile in pictures.tile_rows:
        span_end = next((span_end for span_end in span_ends if span_end > tile.row), 0)
        if not end <= tile.row < tile.row + tile.count <= span_end:
            raise ValueError(f"A tile of {tile.count} rows from row {tile.row} is not in one span, or out of order.")
        end = tile.row + tile.count
        if tile.count > spec.model.tower.max_rows:
            raise ValueError(f"A tile may have {spec.model.tower.max_rows} rows, not {tile.count}.")
        size = tile.count * spec.model.architecture.hidden * FLOAT32_BYTES
        if spec.embeds and len(tile.hidden) != size:
            raise ValueError(f"A tile of {tile.count} rows needs {size} bytes, not {len(tile.hidden)}.")


def checked_tokens(
    spec: ShardSpec, tokens: NDArray[np.int32] | None, rows: int, pictures: PictureInputs
) -> NDArray[np.int32]:
    """The ids that a stage looks up."""
    vocabulary = spec.model.architecture.vocabulary
    if tokens is None or tokens.shape != (rows,):
        raise ValueError(f"The step needs a token id for each of its {rows} rows.")
    tokens = without_placeholders(spec, tokens, pictures)
    if not all(0 <= token < vocabulary for token in tokens.tolist()):
        raise ValueError(f"A token id is outside the vocabulary of {vocabulary}.")
    return tokens


def checked_last_rows(spans: Sequence[Span], requests: Sequence[PoolRequest]) -> list[int]:
    """The last row of each request's span."""
    for request in requests:
        if request.span >= len(spans) or not spans[request.span].count:
            raise ValueError(f"A vector is wanted for span {request.span}, which has no rows in this step.")
    span_ends = list(accumulate(span.count for span in spans))
    return [span_ends[request.span] - 1 for request in requests]


def check_spans(spec: ShardSpec, spans: Sequence[Span], lengths: Mapping[int, int]) -> None:
    """Raise unless each span continues its sequence. `lengths` are those of the sequences that the shard holds."""
    handles = {span.handle for span in spans}
    if len(handles) < len(spans):
        raise ValueError("A step has two spans of one sequence.")
    if len(handles | lengths.keys()) > spec.limits.sequences:
        raise ValueError(f"The KV cache is full: it holds {spec.limits.sequences} sequences.")
    for span in spans:
        length = lengths.get(span.handle, 0)
        if span.start != length or span.count < 0:
            raise ValueError(f"{span} does not continue its sequence, which has {length} tokens.")
        if span.start + span.count > spec.model.context:
            raise ValueError(f"{span} runs past the context of {spec.model.context} tokens.")


def check_prefix(handle: int, length: int, lengths: Mapping[int, int]) -> None:
    """Raise unless the sequence exists, and has that many tokens to fork or to keep."""
    if handle not in lengths:
        raise ValueError(f"There is no sequence {handle}.")
    if not 0 <= length <= lengths[handle]:
        raise ValueError(f"The sequence {handle} has {lengths[handle]} tokens, not {length}.")


def check_new_snapshot(
    handle: int, length: int, lengths: Mapping[int, int], snapshots: Mapping[int, Container[int]]
) -> None:
    """Raise unless the sequence ends at that length. `snapshots` has the lengths of each sequence's snapshots."""
    check_prefix(handle, length, lengths)
    if length != lengths[handle] or length in snapshots[handle]:
        raise ValueError(f"The sequence {handle} cannot take a snapshot at {length}: it has one, or has gone on.")


def check_has_snapshot(
    handle: int, length: int, lengths: Mapping[int, int], snapshots: Mapping[int, Container[int]]
) -> None:
    check_prefix(handle, length, lengths)
    if length not in snapshots[handle]:
        raise ValueError(f"The sequence {handle} has no snapshot at {length}.")
