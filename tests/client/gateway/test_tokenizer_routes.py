"""/tokenize, /detokenize and /tokenizer_info, against the checkpoints' own tokenizers."""

import pytest
from jinja2 import Template
from tokenizers import Tokenizer

from tests.client.gateway.test_dialects import CITY, HI
from tests.models import TINY, TINY_EMBEDDER


def tokenize(http, **body):
    reply = http.post("/tokenize", json=body).raise_for_status().json()
    assert reply["count"] == len(reply["tokens"])
    return reply["tokens"]


def detokenize(http, tokens):
    return http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize("model", [TINY, TINY_EMBEDDER])
@pytest.mark.parametrize("text", ["", " ", "Grüße, 世界!", "</s> a <s>", "past the context " * 400], ids=range(5))
def test_a_text_with_and_without_special_tokens(mixed, model, text):
    own = Tokenizer.from_file(f"{model}/tokenizer.json")
    own.no_truncation()
    assert tokenize(mixed, model=model, prompt=text) == own.encode(text).ids
    bare = own.encode(text, add_special_tokens=False).ids
    assert tokenize(mixed, model=model, prompt=text, add_special_tokens=False) == bare


def test_tokens_are_spelt_and_turned_back_into_text(smol):
    text = "Hello world<|im_end|>"
    reply = smol.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    spelt = ["Hello", " world", "<|im_end|>"]
    assert reply == {"count": 3, "max_model_len": 8192, "tokens": [19556, 905, 2], "token_strs": spelt}
    assert (detokenize(smol, reply["tokens"]), detokenize(smol, [])) == (text, "")
    numbers = detokenize(smol, list(range(1000, 1300)))
    reply = smol.post("/tokenize", json={"prompt": numbers, "return_token_strs": True}).json()
    assert (len(set(reply["tokens"])) > 128, "".join(reply["token_strs"])) == (True, numbers)


def test_a_chat_is_what_its_template_gives(smol):
    info = smol.get("/tokenizer_info").json()
    assert tokenize(smol, prompt=info["eos_token"], add_special_tokens=False) == [2]
    rendered = Template(info["chat_template"]).render(messages=HI, add_generation_prompt=True)
    assert tokenize(smol, messages=HI) == tokenize(smol, prompt=rendered)
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    continued = tokenize(smol, messages=begun, add_generation_prompt=False, continue_final_message=True)
    assert detokenize(smol, continued) == f"{rendered}Well"
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    assert "weather" in detokenize(smol, tokenize(smol, messages=HI, tools=tools))


def test_the_info_is_of_the_model_that_is_named(mixed):
    info = mixed.get("/tokenizer_info", params={"model": TINY_EMBEDDER}).json()
    assert (info["eos_token"], info["chat_template"]) == ("</s>", None)
    assert mixed.get("/tokenizer_info", params={"model": "other"}).status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"messages": []}, "empty"),
        ("/tokenize", {"messages": HI, "chat_template": "{{ 1 }}"}, "chat_template"),
        ("/tokenize", {"messages": HI, "add_generation_prompt": False}, "add_generation_prompt"),
        ("/detokenize", {"tokens": [10**6]}, "1000000"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
        ("/detokenize", {"tokens": [2**40]}, "token"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(tiny, path, body, cause):
    reply = tiny.post(path, json=body)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)
