"""An adapter's two files, as a checkpoint of their own."""

from functools import partial

from shardctl.shared.checkpoint.container import Container, TokenizerFiles
from shardctl.shared.checkpoint.encodings.floats import FLOAT_DTYPES, read_floats
from shardctl.shared.checkpoint.manifest import Manifest
from shardctl.shared.checkpoint.peft.config import CONFIG_FILE, read_config
from shardctl.shared.checkpoint.peft.pairs import read_pairs
from shardctl.shared.checkpoint.repository import read_range
from shardctl.shared.checkpoint.safetensors import read_header
from shardctl.shared.checkpoint.tensors import StoredTensor
from shardctl.shared.errors import ModelError

WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLED_FILE = "adapter_model.bin"


class AdapterContainer(Container):
    """An adapter_model.safetensors beside an adapter_config.json. Its tensors keep PEFT's names."""

    def manifest(self) -> Manifest:
        """An adapter is small, so this fetches it and checks every value."""
        repository = self.repository
        location = repository.source.location
        if CONFIG_FILE not in repository.files:
            raise ModelError(f"{location} has no {CONFIG_FILE}. --adapter takes a LoRA adapter as PEFT saves it.")
        config = repository.json(CONFIG_FILE)
        read_config(config, location)
        if WEIGHTS_FILE not in repository.files and _PICKLED_FILE in repository.files:
            raise ModelError(
                f"{location} has only {_PICKLED_FILE}, a pickle, which could run code when it is read. Save the "
                f"adapter again with a current PEFT, which writes {WEIGHTS_FILE}."
            )
        if WEIGHTS_FILE not in repository.files:
            raise ModelError(f"{location} has no {WEIGHTS_FILE}.")
        path = repository.fetch(WEIGHTS_FILE)
        tensors = read_header(WEIGHTS_FILE, path.stat().st_size, partial(read_range, path))
        manifest = Manifest(repository.source, config, tensors, is_complete=True)
        read_pairs(manifest)
        for name, info in tensors.items():
            if info.dtype not in FLOAT_DTYPES:
                raise ModelError(f"{name} in {location} is stored as {info.dtype}. An adapter needs F32, F16 or BF16.")
            read_floats(StoredTensor(f"{name} of {location}", path, info.start, info))
        return manifest

    def tokenizer_files(self) -> TokenizerFiles:
        raise ModelError(f"{self.repository.source.location} is an adapter, which uses its base model's tokenizer.")

    def may_be_incomplete(self, manifest: Manifest) -> bool:
        return False
