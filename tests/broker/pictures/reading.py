"""Prepares prompts as the broker does."""

from functools import cache

from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.protocol.codec import pack
from shardctl.shared.protocol.messages import Body
from shardctl.shared.protocol.options import Options, ServeOptions

PICTURE = {"type": "image"}


@cache
def open_reader(name, **options):
    resolver = CheckpointResolver()
    return resolver.open_tokenizer(resolver.describe(ServeOptions(str(name), **options)))


def prepare(reader, prompt, pictures=(), options=None, **fields):
    return reader.prepare(pack(Body(prompt, pictures=tuple(pictures), **fields)), options or Options())


def says(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}
