"""`load`: serving one more model, or replacing one without a gap."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shardctl.broker.core.cluster import ClusterState
from shardctl.broker.core.commands.plan import PlanReporter
from shardctl.broker.core.interfaces import ModelResolver, PinnedModel, PromptPreparer
from shardctl.broker.core.outbox import Job
from shardctl.broker.core.placement.catalogue import Catalogue
from shardctl.broker.core.placement.deployment import Deployment
from shardctl.broker.core.placement.opening import Described, describe, weights_of
from shardctl.shared.errors import CapacityError, InvalidRequestError, OverloadedError, ShardctlError
from shardctl.shared.protocol.messages import Load
from shardctl.shared.protocol.status import PlanReport


class PendingLoad(NamedTuple):
    """A `Load`, and how to answer it."""

    load: Load
    done: Callable[[], None]
    failed: Callable[[ShardctlError], None]


class Loader:
    """Carries out `Load`. A served name goes to another model only once that has been opened, and is known to fit."""

    def __init__(self, cluster: ClusterState, models: Catalogue, resolver: ModelResolver, plans: PlanReporter) -> None:
        self._cluster = cluster
        self._models = models
        self._resolver = resolver
        self._plans = plans
        self._replacing: dict[str, PendingLoad] = {}  # by id: the latest call, while its model is opened and planned

    def load(self, call: PendingLoad) -> None:
        options = call.load.order
        self._models.check(options)
        self._replacing.pop(options.id, None)
        earlier = self._models.get(options.id)
        if earlier is None or earlier.is_closed:
            self._models.load(options)
            self._finish(call)
            return
        kept = None
        if earlier.options == options:
            served = earlier.model
            if not (served and any(source and source.is_folder for source in weights_of(served))):
                self._finish(call)
                return
            if not served.source.is_folder:  # a base model on the Hub keeps its commit when its adapter changes
                kept = replace(PinnedModel.of(served), adapter=None)
        self._replacing[options.id] = call
        work = partial(describe, self._resolver, options, kept)
        self._cluster.outbox.run(Job(work, partial(self._on_described, call, earlier), call.failed, is_transfer=True))

    def _on_described(self, call: PendingLoad, earlier: Deployment, described: Described) -> None:
        options = call.load.order
        is_same = (
            earlier.options == options and earlier.model and weights_of(earlier.model) == weights_of(described.model)
        )
        if is_same and self._models.get(options.id) is earlier:
            self._finish(call)
            return
        make_report = self._plans.prepare(options, described)

        def open_and_plan() -> tuple[PromptPreparer, PlanReport]:
            return self._resolver.open_tokenizer(described.model), make_report()

        def opened(outcome: tuple[PromptPreparer, PlanReport]) -> None:
            preparer, report = outcome
            try:
                self._check_replacement(call, earlier, described, report)
            except ShardctlError as error:
                call.failed(error)
                return
            self._models.replace(earlier, options, described, preparer)
            self._finish(call)

        self._cluster.outbox.run(Job(open_and_plan, opened, call.failed, is_transfer=True))

    def _check_replacement(
        self, call: PendingLoad, earlier: Deployment, described: Described, report: PlanReport
    ) -> None:
        options = call.load.order
        if self._replacing.get(options.id) is not call or self._models.get(options.id) is not earlier:
            raise InvalidRequestError(f"{options.id} was loaded again or unloaded meanwhile, so this load is dropped.")
        self._models.check(options)
        self._models.check_is_distinct(options, described.model)
        if earlier.is_training:
            raise OverloadedError(f"{options.id} is being trained. Try again when that job has ended.")
        if report.problem and not earlier.lifecycle.problem:  # one that has no place itself is no loss
            raise CapacityError(f"{report.problem} {options.id} is still served as it was.")

    def _finish(self, call: PendingLoad) -> None:
        load = call.load
        id = load.order.id
        if self._replacing.get(id) is call:
            del self._replacing[id]
        self._models.claim_names(load.order)  # even with the same options, since one may have gone to another model
        if load.other_name:
            self._models.add_name(id, load.other_name)
        if load.is_default:
            self._models.set_default(id)
        call.done()
