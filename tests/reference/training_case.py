"""The examples and the adapter whose gradients are in gradients/. Both PEFT's side and the tests make them here."""

import zlib

import numpy as np

RANK = 2
ALPHA = 3.0
NO_TARGET = -1
# For each example, its length and its first row with a target. The tiny checkpoints' windows are 16.
_SHAPES = [(37, 9), (5, 0), (1, 1), (70, 41), (18, 2)]


def examples():
    """The tokens and the targets of each."""
    random = np.random.RandomState(0)
    made = []
    for length, first_target in _SHAPES:
        tokens = random.randint(0, 288, length).astype(np.int32)
        targets = np.append(tokens[1:], NO_TARGET).astype(np.int32)
        targets[:first_target] = NO_TARGET
        made.append((tokens, targets))
    return made


def adapter_matrix(name, shape):
    """An `A` or a `B`, by its name in PEFT's files."""
    return np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.1, shape).astype(np.float32)
