"""The command line's client."""

import math
from functools import partial

from shardctl.client.blocking import Client, wait_for
from shardctl.client.core.generation import Generation
from shardctl.client.core.requests import TrainingRequest
from shardctl.client.keywords import GenerateKwargs, Prompt, parse_answer_format
from shardctl.client.loading import served_name
from shardctl.client.waiting import check_task, find_model, is_opened
from shardctl.shared.errors import ProtocolError
from shardctl.shared.protocol.messages import GetPlan, Train
from shardctl.shared.protocol.options import Options, ServeOptions
from shardctl.shared.protocol.status import ModelStatus, PlanReport, Task
from shardctl.shared.protocol.training import CallResult, TrainingCall

# For how long a model with a keep-alive of 0 stays, once it has been placed for a command.
_SECONDS_TO_BEGIN = 10.0


class AdminClient(Client):
    """A `Client` that can also plan and train models, which needs the cluster key."""

    def resolve_model(self, name: str | None) -> str | None:
        """Return the id under which the broker serves, or would serve, what the user typed."""
        return None if name is None else served_name(wait_for(self._call()).result(), name)

    def find_model(self, name: str | None, task: Task = "generate") -> ModelStatus:
        """Return the status of a served model, and raise if it is known to be for another task."""
        model = find_model(wait_for(self._call()).result(), name, task)
        if is_opened(model):
            check_task(model, task)
        return model

    def ready_model(self, typed: str | None) -> ModelStatus:
        """Wait until the model that the user means is placed, and can generate."""
        name = self.resolve_model(typed)
        self.wait_ready(model=name)
        model = self.find_model(name)
        if model.state != "ready" and model.options:
            keep_alive = model.options.keep_alive_seconds or _SECONDS_TO_BEGIN
            self.generate([0], model=model.id, max_tokens=0, keep_alive=keep_alive)
        return self.find_model(name)

    def plan(self, options: ServeOptions) -> PlanReport:
        plan = wait_for(self._call(partial(GetPlan, order=options))).reply().plan
        if plan is None:
            raise ProtocolError("The broker answered without a plan.")
        return plan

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
