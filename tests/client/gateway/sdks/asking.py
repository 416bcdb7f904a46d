"""What the tests through real SDKs ask, and what SmolLM2-135M-Instruct with unquantised weights answers."""

from tests.models import SMOL as MODEL

CHAT = "/v1/chat/completions"
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
QUESTION_TOKENS = 37  # QUESTION inside the chat template
ANSWER_TOKENS = (7, 8)  # the end-of-turn token may be counted or not
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
# Recent Anthropic SDKs have no temperature argument; older ones still send the field.
GREEDY = {"temperature": 0}


def user(content):
    return {"role": "user", "content": content}


def chat_body(**fields):
    return {"model": MODEL, "messages": [user(QUESTION)], "temperature": 0, **fields}


def chat(oai, **fields):
    return oai.chat.completions.create(**chat_body(**fields))


def prompt_size(oai, messages, **fields):
    return chat(oai, messages=messages, max_tokens=1, **fields).usage.prompt_tokens
