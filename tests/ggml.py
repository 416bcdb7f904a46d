"""Random blocks of ggml's types, and what the `gguf` package makes of them."""

import gguf
import numpy as np

from shardctl.shared.checkpoint.encodings.ggml_blocks import BLOCK_TYPES

# Each takes seconds to compile. These have every feature of the others but five bits.
QUICK_TYPES = ["Q4_K", "Q6_K", "IQ4_XS", "MXFP4"]


def dequantised(name, rows):
    with np.errstate(all="ignore"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def random_blocks(name, rows, columns, seed=0, largest=1.0):
    """A row of bytes for each row. Every bit is random, but blocks are drawn until their weights are near `largest`."""
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    random = np.random.default_rng(seed)
    candidates = random.integers(0, 256, (4096, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        ratios = np.abs(dequantised(name, candidates)).max(axis=1) / largest
        suitable = candidates[np.argsort(np.maximum(ratios, 1 / ratios), kind="stable")[:64]]
    return random.choice(suitable, (rows, columns // block_columns)).reshape(rows, -1)


def with_extreme_levels(name, rows):
    """The first row gets the highest level throughout, and the second the lowest."""
    kind = BLOCK_TYPES[name]
    blocks = rows.view(kind.layout)
    for row, level in enumerate((np.argmax(kind.values), np.argmin(kind.values))):
        octets = {"low": level % 16 * 17, "high": 255 if level >= 16 else 0, "signed": level ^ 128}
        for part in set(octets) & set(kind.layout.names):
            blocks[part][row] = octets[part]
    return rows
