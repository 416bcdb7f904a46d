"""Each API's way to send a picture gives the answer that the Python client gets."""

import anthropic
import ollama
import openai
import pytest

from shardctl import Client
from shardctl.client.gateway.settings import MAX_BODY_BYTES
from shardctl.shared.protocol.codec import MAX_PICTURES
from tests.mixed import (
    ANSWER_TOKENS,
    PATTERN,
    QUESTION,
    RED,
    SEEING,
    as_base64,
    asking_about,
    data_url,
    greedy,
    image_part,
)
from tests.models import TINY

TEXT = {"type": "text", "text": QUESTION}
CHAT = {"model": "default", "temperature": 0, "max_tokens": ANSWER_TOKENS}
RESPONSES = {"model": "default", "temperature": 0, "max_output_tokens": ANSWER_TOKENS}
MESSAGES = {"model": "default", "max_tokens": ANSWER_TOKENS, "extra_body": {"temperature": 0}}
OPTIONS = {"temperature": 0, "num_predict": ANSWER_TOKENS}
ASKING = {"role": "user", "content": QUESTION}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.fixture(scope="module")
def base_url(mixed_cluster):
    return mixed_cluster.url


@pytest.fixture(scope="module")
def answers(mixed_cluster):
    with Client(mixed_cluster.address) as client:
        texts = {file: greedy(client, asking_about(file)).text for file in (RED, PATTERN)}
    assert texts[RED] != texts[PATTERN]
    return texts


def after_a_call(file):
    result = {"role": "tool", "tool_call_id": "1", "content": [image_part(data_url(file))]}
    return [ASKING, {"role": "assistant", "tool_calls": [CALL]}, result]


def input_image(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def image_block(file):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": as_base64(file)}}


@pytest.mark.parametrize("file", [RED, PATTERN], ids=["red", "pattern"])
def test_a_picture_in_a_question(oai, ant, oll, answers, file):
    responses_input = [{"role": "user", "content": [input_image(file), TEXT | {"type": "input_text"}]}]
    texts = [
        oai.chat.completions.create(messages=asking_about(file), **CHAT).choices[0].message.content,
        oai.responses.create(input=responses_input, **RESPONSES).output_text,
        ant.messages.create(messages=[ASKING | {"content": [image_block(file), TEXT]}], **MESSAGES).content[0].text,
        oll.chat("default", [ASKING | {"images": [file]}], options=OPTIONS).message.content,
        oll.generate("default", QUESTION, images=[file], options=OPTIONS).response,
    ]
    assert texts == [answers[file]] * 5


def test_a_picture_in_a_tool_result(oai, ant, oll, mixed_client):
    expected = greedy(mixed_client, after_a_call(RED))
    items = [
        ASKING,
        {"type": "function_call", "call_id": "1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "1", "output": [input_image(RED)]},
    ]
    blocks = [
        ASKING,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image_block(RED)]}]},
    ]
    turns = [
        ASKING,
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
        {"role": "tool", "images": [RED]},
    ]
    chat = oai.chat.completions.create(messages=after_a_call(RED), logprobs=True, **CHAT)
    assert [entry.logprob for entry in chat.choices[0].logprobs.content] == expected.logprobs
    sizes = [
        oai.responses.create(input=items, **RESPONSES).usage.input_tokens,
        ant.messages.count_tokens(model="default", messages=blocks).input_tokens,
        oll.chat("default", turns, options=OPTIONS).prompt_eval_count,
    ]
    assert sizes == [expected.usage.prompt_tokens] * 3


def test_a_stored_response_keeps_its_picture(oai, answers, mixed_client):
    first = oai.responses.create(input=[{"role": "user", "content": [input_image(RED), TEXT]}], **RESPONSES)
    second = oai.responses.create(input=QUESTION, previous_response_id=first.id, **RESPONSES)
    expected = greedy(mixed_client, [*asking_about(RED), {"role": "assistant", "content": answers[RED]}, ASKING])
    assert (second.output_text, second.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)


def test_pictures_may_take_a_body_past_its_limit(oai, answers):
    large = RED + bytes(MAX_BODY_BYTES)  # what follows the end of a PNG is no part of it
    assert oai.chat.completions.create(messages=asking_about(large), **CHAT).choices[0].message.content == answers[RED]
    with pytest.raises(openai.BadRequestError, match="n times that is over the limit"):
        oai.chat.completions.create(messages=asking_about(large), n=4, **CHAT)


@pytest.mark.parametrize(
    "rest", [b'"base64", "a": [' + b"0," * 9_000_000 + b"0]", b'"' + b"a" * 17_000_000 + b'"'], ids=["values", "text"]
)
def test_nothing_else_may(http, rest):
    assert http.post("/v1/chat/completions", content=b'{"messages": ' + rest + b"}").status_code == 413


def test_a_chat_that_has_gathered_too_many_pictures_loses_its_oldest_turns(oai):
    chat = [*asking_about(RED), {"role": "assistant", "content": "a"}] * MAX_PICTURES + asking_about(RED)
    with pytest.raises(openai.BadRequestError, match=f"limit of {MAX_PICTURES}") as refusal:
        oai.chat.completions.create(messages=chat, **CHAT)
    assert refusal.value.code == "context_length_exceeded"
    reply = oai.chat.completions.with_raw_response.create(messages=chat, extra_body={"truncate": True}, **CHAT)
    assert 2 <= int(reply.headers["x-shardctl-dropped-messages"]) < len(chat) - 1


def test_each_api_gets_its_own_refusal(oai, ant, oll):
    with pytest.raises(openai.BadRequestError, match="cannot see pictures"):
        oai.chat.completions.create(model=TINY, messages=asking_about(RED))
    with pytest.raises(openai.BadRequestError, match="is a file id"):
        oai.responses.create(input=[ASKING | {"content": [{"type": "input_image", "file_id": "1"}]}], **RESPONSES)
    by_url = {"type": "image", "source": {"type": "url", "url": "https://pictures.test/a.png"}}
    with pytest.raises(anthropic.BadRequestError, match="is a URL"):
        ant.messages.create(messages=[ASKING | {"content": [by_url]}], **MESSAGES)
    with pytest.raises(ollama.ResponseError, match=r"Picture 1 .*cut off"):
        oll.generate("default", QUESTION, images=[PATTERN[:200]])
    with pytest.raises(ollama.ResponseError, match="images need the chat template"):
        oll.generate("default", QUESTION, images=[RED], raw=True)


def test_the_listings_say_which_model_sees(oai, oll):
    assert [model.id for model in oai.models.list() if model.can_see] == [SEEING]
    assert ["vision" in oll.show(name).capabilities for name in (SEEING, TINY)] == [True, False]
