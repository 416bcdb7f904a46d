"""Opens all that a model needs to read its prompts."""

from shardctl.broker.pictures.reader import PictureReader
from shardctl.broker.text.examples import ExampleReader
from shardctl.broker.text.pooled_texts import PooledTextReader
from shardctl.broker.text.prompts import PromptReader
from shardctl.broker.text.tokenizer import Tokenizer
from shardctl.shared.checkpoint.sources import load_manifest, open_container
from shardctl.shared.models.spec import Model


def open_prompt_reader(model: Model) -> PromptReader:
    tokenizer = Tokenizer(open_container(model.source))
    pooling = model.architecture.pooling

    def token_id(token: str) -> int | None:
        found = tokenizer.token_id(token)
        return found if found is not None and found < model.architecture.vocabulary else None

    pictures = None
    if model.tower:
        pictures = PictureReader(model.tower, load_manifest(model.source).config, token_id)
        tokenizer.template.add_control_tokens(pictures.tokens)
    pooled_texts = PooledTextReader(pooling, tokenizer) if pooling else None
    return PromptReader(model, tokenizer, pictures, pooled_texts, None if pooling else ExampleReader(tokenizer))
