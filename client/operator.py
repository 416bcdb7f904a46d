"""The command line's client, which also gives the orders that need the cluster key."""

from functools import partial

from shardctl.client.blocking import Client, wait_for
from shardctl.shared.errors import ProtocolError
from shardctl.shared.messages import GetPlan, Load, Unload
from shardctl.shared.options import ModelOrder
from shardctl.shared.status import PlanReport


class Operator(Client):
    def load(self, order: ModelOrder) -> None:
        wait_for(self._call(partial(Load, order=order))).result()

    def unload(self, model: str) -> None:
        wait_for(self._call(partial(Unload, model=model))).result()

    def plan(self, order: ModelOrder) -> PlanReport:
        call = wait_for(self._call(partial(GetPlan, order=order)))
        call.result()
        if call.plan is None:
            raise ProtocolError("The broker answered without a plan.")
        return call.plan
