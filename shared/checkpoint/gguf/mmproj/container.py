"""A GGUF model with its vision tower."""

from shardctl.shared.checkpoint.container import Container, TokenizerFiles
from shardctl.shared.checkpoint.fallback import OriginChain
from shardctl.shared.checkpoint.gguf.container import GgufContainer
from shardctl.shared.checkpoint.gguf.header import header_of
from shardctl.shared.checkpoint.gguf.mmproj.translation import add_tower
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.pair import PairRepository
from shardctl.shared.checkpoint.tensor_cache import TensorCache


class PairContainer(Container):
    """Two GGUF files, which give the manifest of one multimodal checkpoint."""

    def __init__(self, repository: PairRepository, model_file: str, mmproj_file: str) -> None:
        super().__init__(repository)
        self._model = GgufContainer(repository.model, model_file)
        self._mmproj = repository.mmproj
        self._mmproj_file = mmproj_file

    def manifest(self) -> Manifest:
        model = self._model
        text = TensorCache(model.repository.source).manifest(model, OriginChain([model]))
        return add_tower(self.repository.source, text, model.metadata(), header_of(self._mmproj, self._mmproj_file))

    def may_be_incomplete(self, manifest: Manifest) -> bool:
        return False

    def tokenizer_files(self) -> TokenizerFiles:
        return self._model.tokenizer_files()
