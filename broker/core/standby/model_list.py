"""The list of served models, which is all that a restart or a takeover has to carry over."""

from collections.abc import Sequence
from typing import Self

from msgspec import Struct, field

from shardctl.broker.core.interfaces import PinnedModel
from shardctl.broker.core.placement.catalogue import Catalogue
from shardctl.shared.protocol.options import ServeOptions

# Models to open, in order. One without a pin is looked up by its name.
ModelsToOpen = Sequence[tuple[ServeOptions, PinnedModel | None]]


class ServedModel(Struct, frozen=True):
    """One model of the list. The state file stores it, so its fields keep their names."""

    options: ServeOptions = field(name="order")
    pinned: PinnedModel = field(name="model")
    # It came from `shardctl load`. Otherwise it is the broker's own --model, which the next --model replaces.
    is_loaded: bool = False


class ModelList(Struct, frozen=True, omit_defaults=True):
    """The models that a broker serves, and what requests may call them."""

    models: tuple[ServedModel, ...] = ()
    other_names: dict[str, str] = field(default_factory=dict)  # a model's own name, by each of its others
    default: str | None = None  # from `load --default`

    @property
    def own_model(self) -> ServeOptions | None:
        """The one from --model."""
        return next((served.options for served in self.models if not served.is_loaded), None)

    @property
    def to_open(self) -> ModelsToOpen:
        return [(served.options, served.pinned) for served in self.models]

    def updated(self, catalogue: Catalogue, own_model: ServeOptions | None) -> Self:
        """The list as the catalogue has it now. A model that could not be opened this time keeps its entry."""
        earlier = dict(self.to_open)
        models = []
        for deployment in catalogue:
            options = deployment.options
            if pinned := deployment.pinned or earlier.get(options):
                models.append(ServedModel(options, pinned, is_loaded=options != own_model))
        other_names = {other: deployment.name for deployment in catalogue for other in deployment.other_names}
        return type(self)(tuple(models), other_names, catalogue.chosen_default)

    def restore_names(self, catalogue: Catalogue) -> None:
        """Give the models that the catalogue has their other names, and choose the default again."""
        served = {deployment.name for deployment in catalogue}
        for other_name, name in self.other_names.items():
            if name in served:
                catalogue.add_name(name, other_name)
        if self.default in served:
            catalogue.set_default(self.default)
