"""`generate` and `chat`."""

from typing import Annotated

import typer

from shardctl.cli.answering import answer_once, read_prompt
from shardctl.cli.chat import check_chat_options, run_chat
from shardctl.cli.options import AnswerOptions, BrokerOptions, InputDash, ServedModelOption
from shardctl.cli.wait_notes import noting_waits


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
        name = client.resolve_model(model)
        with noting_waits(client, name):
            answer_once(client, text, answer, name)


def chat(broker: BrokerOptions, answer: AnswerOptions, model: ServedModelOption = None) -> None:
    """Have a conversation on a running cluster."""
    check_chat_options(answer)
    with broker.connect() as client:
        name = client.resolve_model(model)
        with noting_waits(client, name):
            run_chat(client, answer, name)
