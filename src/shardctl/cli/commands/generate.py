"""`generate` and `chat`."""

from typing import Annotated

import typer

from shardctl.cli.answering import answer_once, read_prompt
from shardctl.cli.chat import check_chat_options, run_chat
from shardctl.cli.options import AnswerOptions, BrokerOptions, InputDash, ServedModelOption
from shardctl.cli.terminal import say
from shardctl.client.blocking import Client


def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask; - reads standard input.")],
    broker: BrokerOptions,
    answer: AnswerOptions,
    dash: InputDash = None,
    model: ServedModelOption = None,
) -> None:
    """Answer one prompt on a running cluster."""
    text = read_prompt(prompt, with_input=dash is not None)
    with broker.connect() as client:
        _say_if_not_ready(client)
        answer_once(client, text, answer, client.resolve_model(model))


def chat(broker: BrokerOptions, answer: AnswerOptions, model: ServedModelOption = None) -> None:
    """Have a conversation on a running cluster."""
    check_chat_options(answer)
    with broker.connect() as client:
        _say_if_not_ready(client)
        run_chat(client, answer, client.resolve_model(model))


def _say_if_not_ready(client: Client) -> None:
    for model in client.status()["models"]:
        if model["state"] not in ("ready", "failed"):
            problem = model["problem"]
            say(problem["message"] if problem else f"{model['id']} is {model['state']}.", "dim")
