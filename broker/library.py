"""Finds the models that operators order, and settles how each is served."""

from shardctl.broker.text.reader import PromptReader
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.architecture import parse_config
from shardctl.shared.errors import InvalidRequestError, ModelError
from shardctl.shared.model import Dtype, Model
from shardctl.shared.options import ModelOrder
from shardctl.shared.repository import Repository, open_repository, pin
from shardctl.shared.safetensors import FLOAT_DTYPES

# Models are trained for up to a million tokens, whose KV cache would outweigh them.
DEFAULT_CONTEXT = 8192


class CheckpointLibrary:
    def describe(self, order: ModelOrder) -> Model:
        repository = open_repository(pin(order.name, order.revision))
        if "config.json" not in repository.files:
            raise ModelError(f"{order.name} has no config.json. shardctl reads checkpoints as transformers saves them.")
        architecture = parse_config(repository.json("config.json"))
        context = order.context or min(architecture.max_context, DEFAULT_CONTEXT, order.kv_tokens or DEFAULT_CONTEXT)
        if context > architecture.max_context:
            raise InvalidRequestError(
                f"--context is {context:,}, but {order.name} takes at most {architecture.max_context:,} tokens."
            )
        kv_tokens = order.kv_tokens or 2 * context
        if kv_tokens < context:
            raise InvalidRequestError(f"--kv-tokens is {kv_tokens:,}, which cannot hold one context of {context:,}.")
        stored = _stored_dtype(repository)
        return Model(
            repository.source, architecture, stored if order.dtype == "auto" else order.dtype, context, kv_tokens
        )

    def reader(self, model: Model) -> PromptReader:
        return PromptReader(model, Tokenizer(open_repository(model.source)))


def _stored_dtype(repository: Repository) -> Dtype:
    """From the tensors themselves, since configs can be wrong. Only float32 holds a mix without loss."""
    kinds = sorted({tensor.dtype for tensor in repository.tensors.values() if len(tensor.shape) == 2})
    floats = [FLOAT_DTYPES[kind] for kind in kinds if kind in FLOAT_DTYPES]
    if not floats:
        stored = " and ".join(kinds) or "nothing"
        raise ModelError(f"The weights of {repository.source.location} are stored as {stored}, which is not supported.")
    return floats[0] if len(floats) == 1 else "f32"
