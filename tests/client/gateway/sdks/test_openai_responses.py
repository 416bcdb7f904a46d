"""/v1/responses, through OpenAI's SDK."""

from typing import Literal

import pydantic

from tests.client.gateway.sdks.asking import ANSWER, GREEDY, QUESTION, QUESTION_TOKENS, chat
from tests.models import SMOL as MODEL


class Verdict(pydantic.BaseModel):
    colour: Literal["teal", "mauve"]


def test_responses_streamed_or_not(oai):
    """The SDK's responses.stream() needs output, output_index and content_index."""
    body = {"model": MODEL, "input": QUESTION, "max_output_tokens": 24, **GREEDY}
    whole = oai.responses.create(store=False, **body)
    assert (whole.status, whole.output_text) == ("completed", ANSWER)
    assert whole.usage.input_tokens == QUESTION_TOKENS
    with oai.responses.stream(**body) as stream:
        events = list(stream)
        assert stream.get_final_response().output_text == ANSWER
    deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
    assert "".join(deltas) == ANSWER
    assert events[0].type == "response.created"
    assert events[-1].type == "response.completed"
    numbers = [event.sequence_number for event in events]
    assert numbers == sorted(set(numbers))


def test_responses_text_format_is_enforced(oai):
    reply = oai.responses.parse(model=MODEL, input=QUESTION, max_output_tokens=32, text_format=Verdict, **GREEDY)
    assert reply.output_parsed.colour in ("teal", "mauve")


def test_logprobs_come_with_each_piece_of_text_and_with_the_whole(oai):
    body = {"model": MODEL, "input": QUESTION, "max_output_tokens": 24, "top_logprobs": 1, **GREEDY}
    *events, last = oai.responses.create(stream=True, **body)
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert ["".join(entry.token for entry in event.logprobs) for event in deltas] == [event.delta for event in deltas]
    expected = chat(oai, logprobs=True).choices[0].logprobs.content
    whole = last.response.output[0].content[0].logprobs
    assert [(entry.token, entry.logprob) for entry in whole] == [(entry.token, entry.logprob) for entry in expected]
