"""Adapters that are too many to store, as random tensors that follow from their names."""

import zlib

import numpy as np

# Every way to scale a product at once.
SETTINGS = {"r": 4, "lora_alpha": 3, "rank_pattern": {"down_proj": 3}, "alpha_pattern": {r"1\.self_attn\.o_proj": 5}}


def random_adapter(modules, seed=0):
    """`modules` has the outputs and inputs of each, by its path. Its values do not depend on the path's prefix."""
    tensors = {}
    for path, (outputs, inputs) in modules.items():
        random = np.random.RandomState(zlib.crc32(path.partition("layers.")[2].encode()) ^ seed)
        rank = 3 if path.endswith(".down_proj") else 4
        tensors[f"{path}.lora_A.weight"] = random.normal(0, 0.15, (rank, inputs)).astype(np.float32)
        tensors[f"{path}.lora_B.weight"] = random.normal(0, 0.25, (outputs, rank)).astype(np.float32)
    return tensors
