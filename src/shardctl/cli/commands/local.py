"""`run` and `up`: a whole cluster on this machine."""

import contextlib
import dataclasses
import signal
import time
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from shardctl.cli.answering import answer_once, read_prompt
from shardctl.cli.banner import print_broker_banner
from shardctl.cli.chat import check_chat_options, run_chat
from shardctl.cli.loading import show_loading
from shardctl.cli.options import (
    AnswerOptions,
    HttpOptions,
    InputDash,
    ListenOptions,
    LogLevel,
    ModelOptions,
    WorkerOptions,
)
from shardctl.cli.terminal import say, stderr
from shardctl.client.admin import AdminClient
from shardctl.client.blocking import Client
from shardctl.client.waiting import MODEL_KINDS
from shardctl.local import DEFAULT_MODEL, LocalCluster
from shardctl.shared.errors import BrokerError, CapacityError, InvalidRequestError, WorkerError
from shardctl.shared.models.aliases import is_alias
from shardctl.shared.models.references import is_surely_a_model
from shardctl.shared.net.address import Address

Workers = Annotated[
    int,
    typer.Option(
        min=1,
        max=64,
        help="How many worker processes. Left out, a machine with a GPU gets one for each device.",
        rich_help_panel="Workers",
    ),
]
OptionalWorkers = Annotated[
    int | None,
    typer.Option(
        min=1, max=64, help="How many worker processes; by default one for each device.", rich_help_panel="Workers"
    ),
]

# While these clients wait, nothing restarts the broker, so there is no point in waiting long for it.
_RECONNECT_SECONDS = 2
_CHECK_SECONDS = 0.5


def run(
    model: ModelOptions,
    worker: WorkerOptions,
    answer: AnswerOptions,
    prompt: Annotated[str | None, typer.Argument(help="What to ask; - reads standard input. Without it, chat.")] = None,
    dash: InputDash = None,
    workers: OptionalWorkers = None,
    log_level: LogLevel = "off",
) -> None:
    """Start a cluster on this machine, answer a prompt or chat, and stop it."""
    if prompt is None:
        check_chat_options(answer)
    elif model.model is None and (is_alias(prompt) or is_surely_a_model(prompt)):
        raise InvalidRequestError(f"{prompt} is a model's name, not a prompt. Use `shardctl run --model {prompt}`.")
    text = None if prompt is None else read_prompt(prompt, with_input=dash is not None)
    worker = _settle_with_cpu(model, worker, is_count_given=workers is not None)
    if worker.with_cpu:
        model = dataclasses.replace(model, replicas=model.replicas or 1)  # one stream has no use for more
    with (
        _start_cluster(
            model, worker, workers=workers or _fewest_workers(model, worker), log_level=log_level
        ) as cluster,
        AdminClient(cluster.address, reconnect_timeout=_RECONNECT_SECONDS) as client,
    ):
        show_loading(client, lambda: _check_can_answer(cluster, client))
        try:
            if text is None:
                run_chat(client, answer)
            else:
                answer_once(client, text, answer)
        except (BrokerError, CapacityError):
            cluster.check()  # a process that died is the cause, and the usual remedies do not apply
            raise


def up(
    invocation: typer.Context,
    model: ModelOptions,
    worker: WorkerOptions,
    listen: ListenOptions,
    http: HttpOptions,
    workers: Workers = 2,
    log_level: LogLevel = "warning",
) -> None:
    """Start a cluster on this machine, and serve until interrupted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    source = invocation.get_parameter_source("workers")
    worker = _settle_with_cpu(model, worker, is_count_given=source is not None and source.name != "DEFAULT")
    listening = dataclasses.asdict(listen)
    if listen.http:
        listening["http"] = dataclasses.asdict(http)
    with (
        contextlib.suppress(KeyboardInterrupt),
        _start_cluster(model, worker, workers=workers, log_level=log_level, **listening) as cluster,
    ):
        with Client(cluster.address, cluster.key, reconnect_timeout=_RECONNECT_SECONDS) as client:
            task = show_loading(client, cluster.check)["task"]
        broker = Address(listen.host, Address.parse(cluster.address).port)
        gateway = None
        if cluster.url:
            gateway = Address(http.http_host or listen.host, urlsplit(cluster.url).port or 0)
        print_broker_banner(broker, cluster.key, gateway, http, task)
        if not worker.with_cpu:
            say(
                "The split is fixed: workers that you add wait as spares, or form replicas with the same split. "
                "To let the planner choose the split, use `shardctl broker`.",
                "dim",
            )
        say("Ctrl-C stops the cluster.", "dim")
        while True:
            time.sleep(_CHECK_SECONDS)
            _keep_broker_running(cluster)


def _check_can_answer(cluster: LocalCluster, client: Client) -> None:
    cluster.check()
    for model in client.status()["models"]:
        if model["task"] != "generate":
            raise InvalidRequestError(
                f"{model['id']} is {MODEL_KINDS[model['task']]}, so it cannot answer or chat. "
                f"Serve it with `shardctl up --model {model['id']}`, which says how to use it."
            )


def _settle_with_cpu(model: ModelOptions, worker: WorkerOptions, is_count_given: bool) -> WorkerOptions:
    """The options, with `with_cpu` saying whether GPUs and the processor are to work together here."""
    if worker.with_cpu and is_count_given:
        raise InvalidRequestError("--with-cpu starts a worker for each device, so it does not go with --workers.")
    is_divided_by_hand = bool(is_count_given or model.stages or model.tensor_parallel or model.replicas)
    return dataclasses.replace(worker, with_cpu=bool(worker.gpus_to_combine(is_divided_by_hand)))


def _fewest_workers(model: ModelOptions, worker: WorkerOptions) -> int:
    """One for each device, or as many as the model's options need."""
    from shardctl.worker.engines import accelerators_of

    needed = (model.stages or 1) * (model.tensor_parallel or 1) * (model.replicas or 1)
    return max(needed, 1 if worker.device else len(accelerators_of(worker.engine)))


def _keep_broker_running(cluster: LocalCluster) -> None:
    try:
        cluster.check()
    except WorkerError:
        pass  # the broker copes with that, and logs it
    except BrokerError as error:
        say(f"{error} Starting another.")
        cluster.restart_broker()


def _start_cluster(model: ModelOptions, worker: WorkerOptions, **others: Any) -> LocalCluster:
    if model.model is None:
        model = dataclasses.replace(model, model=DEFAULT_MODEL)
    with stderr.status("Starting the broker and the workers", spinner_style="none"):
        cluster = LocalCluster(**dataclasses.asdict(model), **dataclasses.asdict(worker), **others)
    for note in cluster.notes:
        say(note)
    return cluster
