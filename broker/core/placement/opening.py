"""The slow part of opening a model, which runs as a job."""

from typing import NamedTuple

from msgspec.structs import replace

from shardctl.broker.core.interfaces import ModelResolver, PinnedModel
from shardctl.shared.errors import ShardctlError
from shardctl.shared.models.spec import Model, Source
from shardctl.shared.protocol.options import ServeOptions


class Described(NamedTuple):
    """What the configs of a model and of its draft model say."""

    model: Model
    draft: Model | None = None
    draft_error: ShardctlError | None = None


def describe(resolver: ModelResolver, options: ServeOptions, pinned: PinnedModel | None = None) -> Described:
    """For a model that has been served before, the loss of its draft model does not keep it from serving."""
    model = resolver.describe(options, pinned)
    if options.names:
        model = replace(model, served_as=options.id)
    if not options.draft_model:
        return Described(model)
    try:
        return Described(model, resolver.describe_draft(options, model, is_trusted=bool(pinned)))
    except ShardctlError as error:
        if not pinned:
            raise
        return Described(model, draft_error=error)


def weights_of(model: Model) -> tuple[Source, Source | None]:
    """Its checkpoint and its adapter."""
    return model.source, model.adapter_source
