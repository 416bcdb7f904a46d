"""The command line's client."""

import math
from functools import partial

from shardctl.client.blocking import Client, wait_for
from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import TrainingRequest
from shardctl.client.keywords import GenerateKwargs, Prompt, parse_answer_format
from shardctl.client.waiting import check_task, find_model, is_opened
from shardctl.shared.errors import ProtocolError
from shardctl.shared.models.aliases import full_name
from shardctl.shared.models.references import local_reference
from shardctl.shared.protocol.messages import GetPlan, Load, Train, Unload
from shardctl.shared.protocol.options import Options, ServeOptions
from shardctl.shared.protocol.status import ModelStatus, PlanReport, Task
from shardctl.shared.protocol.training import CallResult, TrainingCall


def canonical_model_name(name: str) -> str:
    """Expand an alias, and make a path absolute, since the broker has another working folder."""
    local = local_reference(name)
    return local.absolute_name if local else full_name(name)


class AdminClient(Client):
    """A `Client` that can also load, unload, plan and train models, which needs the cluster key."""

    def resolve_model(self, name: str | None) -> str | None:
        """Return the id under which the broker serves, or would serve, what the user typed."""
        if name is None or any(model["id"] == name for model in self.status()["models"]):
            return name
        return canonical_model_name(name)

    def find_model(self, name: str | None, task: Task = "generate") -> ModelStatus:
        """Return the status of a served model, and raise if it is known to be for another task."""
        model = find_model(wait_for(self._call()).result(), name, task)
        if is_opened(model):
            check_task(model, task)
        return model

    def ready_model(self, typed: str | None) -> ModelStatus:
        """Wait until the model that the user means can generate."""
        name = self.resolve_model(typed)
        self.wait_ready(model=name)
        return self.find_model(name)

    def load(self, options: ServeOptions, other_name: str | None = None) -> None:
        wait_for(self._call(partial(Load, order=options, other_name=other_name))).result()

    def unload(self, model: str) -> None:
        wait_for(self._call(partial(Unload, model=model))).result()

    def plan(self, options: ServeOptions) -> PlanReport:
        call = wait_for(self._call(partial(GetPlan, order=options)))
        call.result()  # raises if the broker refused
        if call.plan is None:
            raise ProtocolError("The broker answered without a plan.")
        return call.plan

    def train(self, call: TrainingCall, payload: bytes = b"") -> CallResult:
        """Make one call to this connection's training job."""
        request = TrainingRequest(Train(f"train#{next(self._request_numbers)}", call), payload)
        self._connection.submit(request, math.inf)
        return wait_for(request).result()

    def start_tokenizing(self, prompt: Prompt, keywords: GenerateKwargs, completion: str | None = None) -> Generation:
        """Its `Started` has the prompt's ids and, for a chat or a text with a completion, examples to train on."""
        answer_format = parse_answer_format(prompt, keywords, continues=False)
        as_examples = answer_format.is_chat or completion is not None
        options = Options(model=keywords.get("model"), max_tokens=0, as_examples=as_examples)
        id = f"tokenize#{next(self._request_numbers)}"
        generation = Generation(id, prompt, options, answer_format, completion=completion)
        self._connection.submit(generation, math.inf)
        return generation
