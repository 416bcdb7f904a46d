"""Random blocks of ggml's types, and what the `gguf` package makes of them."""

import gguf
import numpy as np


def dequantised(name, rows):
    with np.errstate(all="ignore"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])


def random_blocks(name, rows, columns, seed=0, largest=1.0):
    """A row of bytes for each row. Every bit is random, but blocks are drawn until their weights are near `largest`."""
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    random = np.random.default_rng(seed)
    candidates = random.integers(0, 256, (4096, block_bytes), np.uint8)
    sizes = np.abs(dequantised(name, candidates)).max(axis=1)
    suitable = candidates[np.argsort(np.abs(np.log(sizes / largest + 1e-30)))[:64]]
    return random.choice(suitable, (rows, columns // block_columns)).reshape(rows, -1)
