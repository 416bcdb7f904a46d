"""Seeded changes to a JSON document that leave it JSON, for property tests that must get past the first check."""

import json
import random

_NESTED = "a stand-in for nesting that is too deep to write"
_ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 2**31, 2**63 - 1, 2**63, -(2**63) - 1, 10**30, 10**400, 0.5, -0.0, 1e308, 1e-320),
    *("", " ", "\x00", "é🦙", "²", "-1", "{", "null", "<|im_end|>", "</think>", "x" * 300, _NESTED, _NESTED),
    *([], [None], [[]], [{}], [""], [0], [1, "a"], {}, {"": ""}, {"type": None}, {"type": []}, {"1": {}}),
]


def mutated(document, seed):
    """The text of `document` after up to three changes. Its own keys and values turn up in the wrong places too."""
    rng = random.Random(seed)
    root = json.loads(json.dumps([document]))
    for _ in range(rng.randint(1, 3)):
        places = list(_places(root))
        parent, key = rng.choice(places)
        donor, donor_key = rng.choice(places)
        value = json.loads(json.dumps(rng.choice(_ODD_VALUES) if rng.random() < 0.7 else donor[donor_key]))
        change = rng.random()
        if change < 0.2 and parent is not root:
            del parent[key]
        elif change < 0.35 and isinstance(parent, dict):
            parent[str(donor_key)] = value
        elif change < 0.45:
            parent[key] = [parent[key], value]
        else:
            parent[key] = value
    opening, closing = rng.choice([("[", "]"), ('{"a":', "}")])
    depth = int(2 ** rng.uniform(5, 14))
    return json.dumps(root[0]).replace(json.dumps(_NESTED), f"{opening * depth}0{closing * depth}")


def _places(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])
