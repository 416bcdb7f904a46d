"""Opens all that a model needs to read its prompts."""

from shardctl.broker.text.prompts import PromptReader
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.sources import open_container
from shardctl.shared.models.spec import Model


def open_prompt_reader(model: Model) -> PromptReader:
    return PromptReader(model, Tokenizer(open_container(model.source)))
