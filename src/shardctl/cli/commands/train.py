"""`train`: a LoRA adapter, learnt through the pipeline of a served model."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from shardctl.cli.documents import Document, read_documents
from shardctl.cli.options import BrokerOptions, FieldOption, FormatOption, JsonFlag, ServedModelOption
from shardctl.cli.terminal import say
from shardctl.cli.training.batches import ROOMY_TOKENS
from shardctl.cli.training.dataset import Dataset, tokenize
from shardctl.cli.training.display import TrainingDisplay
from shardctl.cli.training.loop import PaceOptions, TrainingLoop
from shardctl.cli.training.output import JobRecord, OutputFolder
from shardctl.cli.training.records import as_chat, digest_of, read_example
from shardctl.cli.training.remote_job import RemoteJob, base_of, check_cluster_can_train, check_same_base
from shardctl.cli.training.settings import LearningOptions, TrainingSettings
from shardctl.cli.wait_notes import noting_waits
from shardctl.client.admin import AdminClient
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.models.training import TrainingSpec
from shardctl.shared.protocol.status import ModelStatus


def train(
    file: Annotated[str, typer.Argument(help="The examples, as JSON Lines or plain text; - reads standard input.")],
    output: Annotated[Path, typer.Option(help="The folder for the adapter and the checkpoint.")],
    learning: LearningOptions,
    pace: PaceOptions,
    broker: BrokerOptions,
    model: ServedModelOption = None,
    validation: Annotated[
        str | None, typer.Option(metavar="FILE", help="Examples that are only scored, now and then.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint in the output folder.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what the output folder holds.")] = False,
    format: FormatOption = "auto",
    field: FieldOption = "text",
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune a served model with LoRA, and write an adapter in PEFT's format."""
    if resume and overwrite:
        raise InvalidRequestError("Give --resume or --overwrite, not both.")
    documents = read_documents(file, format, field, read_example)
    held_out = read_documents(validation, format, field, read_example) if validation else None
    digest = digest_of(documents)
    folder = OutputFolder(output.expanduser())
    with folder.locked():
        saved = folder.read_record() if resume else None
        if not (resume or overwrite):
            folder.check_unused()
        if saved and saved.data_digest != digest:
            raise InvalidRequestError(
                f"The checkpoint was trained on other data than {file}. Give that, or start again with --overwrite."
            )
        settings = learning.settings(saved.settings if saved else None)
        with broker.connect() as client:
            served = _ready_model(client, model, saved)
            base = base_of(served)
            context = served.context or 0
            if saved:
                check_same_base(saved.base, base)
            check_cluster_can_train(client, base, settings.modules, pace.max_wait)
            data = _tokenize(client, served, settings, file, documents)
            scored = _tokenize(client, served, settings, validation, held_out) if validation and held_out else None
            del documents, held_out

            steps = learning.step_count(max(len(data) / settings.batch_size, 1), saved.steps if saved else None)
            settings = settings.with_defaults(context, steps)
            record = JobRecord(base=base, data_digest=digest, settings=settings, steps=steps)
            if saved:
                record = _resumed(saved, record)
            if record.step < steps:
                done = f", of which {record.step:,} are done" if record.step else ""
                say(f"Training {base.id} for {steps:,} steps{done}.")
                job = RemoteJob(client, base, _spec(settings, context, [data, scored or data]))
                with TrainingDisplay(record.step, steps, as_json) as display:
                    TrainingLoop(
                        job=job, record=record, data=data, validation=scored, output=folder, pace=pace, display=display
                    ).run()
            else:  # a kill may have come between the last checkpoint and its adapter
                folder.write_adapter(record)
    say(f"The adapter of step {steps:,} is in {folder.path}. To serve it:")
    (say if as_json else print)(_serving_command(served, folder.path, broker))


def _ready_model(client: AdminClient, typed: str | None, saved: JobRecord | None) -> ModelStatus:
    """A resumed job keeps to its model, while that is served."""
    if typed is None and saved and any(model["id"] == saved.base.id for model in client.status()["models"]):
        typed = saved.base.id
    with noting_waits(client, client.resolve_model(typed)):
        return client.ready_model(typed)


def _tokenize(
    client: AdminClient, model: ModelStatus, settings: TrainingSettings, file: str, documents: list[Document]
) -> Dataset:
    if model.has_chat_template and not settings.raw:
        documents = list(map(as_chat, documents))
    name = "Standard input" if file == "-" else file
    return tokenize(client, model.id, name, documents, settings.length_within(model.context or 0))


def _resumed(saved: JobRecord, wanted: JobRecord) -> JobRecord:
    """Only its length may change, and with it the decay of the learning rate."""
    if wanted.steps < saved.step:
        raise InvalidRequestError(f"The checkpoint is at step {saved.step:,}, past --steps {wanted.steps:,}.")
    if wanted.steps != saved.steps:
        say(f"The job was to end at step {saved.steps:,}. Its learning rate now decays until step {wanted.steps:,}.")
    return replace(saved, base=wanted.base, steps=wanted.steps)


def _spec(settings: TrainingSettings, context: int, datasets: list[Dataset]) -> TrainingSpec:
    """Workers set memory aside for the largest micro-batch, so that is no larger than the data needs."""
    longest = max(dataset.longest for dataset in datasets)
    roomy = min(ROOMY_TOKENS, settings.length_within(context), settings.batch_size * longest)
    return TrainingSpec(
        rank=settings.rank,
        alpha=settings.lora_alpha,
        micro_batch_tokens=max(longest, roomy),
        seed=settings.seed,
        modules=settings.modules,
    )


def _serving_command(model: ModelStatus, folder: Path, broker: BrokerOptions) -> str:
    assert model.options
    folder = folder.resolve()
    name = folder.name if folder.name not in (model.id, *model.other_names) else f"{folder.name}-lora"
    words = ["shardctl", "load", model.options.name, "--adapter", str(folder), "--name", name]
    words += replace(model.options, names=()).arguments
    if broker.broker:
        words += ["--broker", broker.broker]
    if broker.key_file:
        words += ["--key-file", str(broker.key_file)]
    return shlex.join(words)
