"""Models that were pinned earlier, by this broker or by its partner, against the files that are here now."""

from msgspec.structs import replace

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.standby.model_list import ModelList, ModelsToOpen
from shardctl.broker.models.resolver import CheckpointResolver
from shardctl.shared.checkpoint.folder import has_same_content, with_content_hash
from shardctl.shared.checkpoint.pair import without_mmproj
from shardctl.shared.checkpoint.sources import open_repository, pin
from shardctl.shared.errors import ShardctlError
from shardctl.shared.models.spec import Model
from shardctl.shared.protocol.options import ServeOptions


class VerifyingResolver(CheckpointResolver):
    """A resolver that opens a pinned folder only if this machine's copy has the very files that were pinned."""

    def describe(self, options: ServeOptions, pinned: PinnedModel | None = None) -> Model:
        if pinned:
            for source in (without_mmproj(pinned.source), pinned.adapter):
                if source and source.is_folder:
                    open_repository(source).check_untouched()
        return super().describe(options, pinned)


def models_to_open(remembered: ModelList, given: ServeOptions | None) -> ModelsToOpen:
    """What a broker starts with: the model that it is given, or else last time's, and those from `shardctl load`."""
    wanted = [served.options for served in remembered.models if served.is_loaded]
    if own := given or remembered.own_model:
        wanted = [own, *(options for options in wanted if options.id != own.id)]
    pins = dict(remembered.to_open)
    return [(options, _still_valid(pins.get(options), given if options is given else None)) for options in wanted]


def _still_valid(pinned: PinnedModel | None, typed: ServeOptions | None) -> PinnedModel | None:
    """None if its folder holds other files now. A relative path that was `typed` again may mean another folder."""
    if pinned and pinned.adapter and pinned.adapter.is_folder:
        pinned = replace(pinned, adapter=None)  # pinning it again gives the same, unless it has changed
    if not pinned or not pinned.source.is_folder:
        return pinned
    earlier = without_mmproj(pinned.source)
    try:
        present = pin(typed.name if typed else earlier.location)
    except ShardctlError:
        return None
    if has_same_content(earlier, present):
        return pinned
    # Workers have caches under an earlier release's version, even if this machine's has been deleted.
    if earlier.location == present.location and (upgraded := with_content_hash(earlier)):
        return replace(pinned, source=upgraded)
    return None
