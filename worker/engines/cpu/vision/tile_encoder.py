"""A loaded tower, as a worker sees it."""

import numpy as np
from numpy.typing import NDArray

from shardctl.shared.models.vision.tower import Tower
from shardctl.shared.protocol.progress import OnProgress
from shardctl.shared.protocol.steps import Tile
from shardctl.worker.engines.cpu.thread_pool import Program, ThreadPool
from shardctl.worker.engines.cpu.vision.gemma4 import Gemma4TowerModel
from shardctl.worker.engines.cpu.vision.model import TowerModel
from shardctl.worker.engines.cpu.vision.patches import PatchGrid
from shardctl.worker.engines.cpu.vision.qwen3_5 import Qwen35TowerModel
from shardctl.worker.engines.cpu.vision.siglip import Gemma3TowerModel, SiglipModel
from shardctl.worker.engines.cpu.vision.weights import load_tower_weights
from shardctl.worker.engines.cpu.warmup import compile_phases
from shardctl.worker.weights.checkpoint import Checkpoint

_MODELS: dict[str, type[TowerModel]] = {
    "idefics3": SiglipModel,
    "gemma3": Gemma3TowerModel,
    "gemma4": Gemma4TowerModel,
    "qwen3_5": Qwen35TowerModel,
}


class CpuTileEncoder:
    """A tower with threads of its own, which sleep between tiles."""

    def __init__(self, tower: Tower, checkpoint: Checkpoint, threads: int, on_progress: OnProgress) -> None:
        self._pool = ThreadPool(threads)
        try:
            weights = load_tower_weights(tower, checkpoint, self._pool, on_progress)
            self._model = _MODELS[tower.kind](tower, weights, threads)
            encoder_phases = list(self._model.encoder_phases())
            projector_phases = list(self._model.projector_phases())
            compile_phases(encoder_phases + projector_phases, on_progress)
            self._encoder = Program(encoder_phases)
            self._projector = Program(projector_phases)
        except BaseException:
            self._pool.close()
            raise

    def encode(self, tile: Tile) -> NDArray[np.float32]:
        model = self._model
        tower = model.tower
        grid = PatchGrid.of(tile, tower)
        patches = len(grid.y)
        rows = tower.rows(tile.height, tile.width)

        hidden = model.hidden.data.array[:patches, : tower.hidden]
        hidden[:] = model.place(grid)
        model.pixels.data.array[:patches, : tower.patch_values] = grid.cut(tile, tower)
        model.patch_space.prepare([patches])
        self._pool.run(self._encoder)

        merged = model.merge(hidden.reshape(rows, -1, tower.hidden))
        model.merged.data.array[:rows, : merged.shape[1]] = merged
        model.row_space.prepare([rows])
        self._pool.run(self._projector)
        return model.outputs.data.array[:rows, : tower.output_width].copy()

    def close(self) -> None:
        self._pool.close()
        del self._model, self._encoder, self._projector
