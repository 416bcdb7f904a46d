"""The command line's client, which also gives the orders that need the cluster key."""

from functools import partial
from pathlib import Path

from shardctl.client.blocking import Client, wait_for
from shardctl.shared.errors import ProtocolError
from shardctl.shared.models.aliases import full_name
from shardctl.shared.protocol.messages import GetPlan, Load, Unload
from shardctl.shared.protocol.options import ServeOptions
from shardctl.shared.protocol.status import PlanReport


def canonical_model_name(name: str) -> str:
    """The broker has another working folder."""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else full_name(name)


class AdminClient(Client):
    def served_as(self, name: str | None) -> str | None:
        if name is None or any(model["id"] == name for model in self.status()["models"]):
            return name
        return canonical_model_name(name)

    def load(self, order: ServeOptions) -> None:
        wait_for(self._call(partial(Load, order=order))).result()

    def unload(self, model: str) -> None:
        wait_for(self._call(partial(Unload, model=model))).result()

    def plan(self, order: ServeOptions) -> PlanReport:
        call = wait_for(self._call(partial(GetPlan, order=order)))
        call.result()
        if call.plan is None:
            raise ProtocolError("The broker answered without a plan.")
        return call.plan
