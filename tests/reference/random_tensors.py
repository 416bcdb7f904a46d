"""Checkpoints that are too many to store, as random tensors that follow from their names."""

import zlib

import numpy as np


def random_tensors(shapes):
    """By name, in float32. NumPy promises that `RandomState` gives the same numbers for ever."""
    tensors = {}
    for name, shape in shapes.items():
        mean = 1 if "norm" in name and name.endswith(".weight") else 0
        tensors[name] = np.random.RandomState(zlib.crc32(name.encode())).normal(mean, 0.15, shape).astype(np.float32)
    return tensors
