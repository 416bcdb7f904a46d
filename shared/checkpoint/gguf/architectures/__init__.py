"""What llama.cpp's converter makes of each family. Every `GgufArchitecture` in this folder is found by itself."""

from functools import cache

from shardctl.shared.checkpoint.gguf.architecture import GgufArchitecture
from shardctl.shared.subclasses import subclasses_in


@cache
def architectures() -> dict[str, type[GgufArchitecture]]:
    """By `general.architecture`."""
    found: dict[str, type[GgufArchitecture]] = {}
    for architecture in subclasses_in(__name__, GgufArchitecture):
        assert architecture.name not in found, f"two classes claim the architecture {architecture.name}"
        found[architecture.name] = architecture
    return found
