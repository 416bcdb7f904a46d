"""The random checkpoints that are timed. Each is made once, when first needed."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.programs import made
from benchmarks.random_checkpoint import LLAMA_3_8B_4BIT, Shape, checkpoint_bytes, write_random_checkpoint
from benchmarks.random_gguf import GgufShape, llama_gguf, tensor_bytes, write_random_gguf

TITLES = {"q4_k_m": "Q4_K_M", "mlx4": "MLX 4-bit", "bf16": "bf16"}
# The weights that llama.cpp runs beside each. It cannot read MLX's.
PEER_WEIGHTS = {"q4_k_m": "q4_k_m", "mlx4": "q4_k_m", "bf16": "bf16"}
_SHAPES = {
    "8b": LLAMA_3_8B_4BIT,
    "tiny": replace(
        LLAMA_3_8B_4BIT, layers=2, hidden=256, mlp=512, head_dim=64, heads=4, kv_heads=2, vocabulary=49_152
    ),
}


@dataclass(frozen=True)
class Checkpoints:
    """One shape, with each kind of weights in `TITLES`."""

    folder: Path
    shape_name: str
    tokenizer: Path

    def path(self, weights: str) -> Path:
        name = f"{self.shape_name}-{weights}"
        if weights == "mlx4":
            return made(self.folder / name, lambda path: write_random_checkpoint(path, self._shape, self.tokenizer))
        shape = self._gguf_shape(weights)
        return made(self.folder / f"{name}.gguf", lambda path: write_random_gguf(path, shape, self.tokenizer))

    def bytes_needed(self, weights: str, kv_tokens: int) -> int:
        """On the device, for the weights and a KV cache of 16-bit values."""
        shape = self._shape
        cache = 2 * 2 * kv_tokens * shape.layers * shape.kv_heads * shape.head_dim
        return cache + (checkpoint_bytes(shape) if weights == "mlx4" else tensor_bytes(self._gguf_shape(weights)))

    @property
    def _shape(self) -> Shape:
        return _SHAPES[self.shape_name]

    def _gguf_shape(self, weights: str) -> GgufShape:
        return llama_gguf(self._shape, is_quantised=weights == "q4_k_m")
