"""vLLM's /tokenize, /detokenize and /tokenizer_info."""

from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct

from shardctl.client.gateway.completion import MAX_CHOICES, CompletionRequest, RequestContext
from shardctl.client.gateway.dialects.fields import parse_fields
from shardctl.client.gateway.handlers import Json
from shardctl.client.keywords import GenerateKwargs
from shardctl.shared.errors import InvalidRequestError
from shardctl.shared.protocol.status import ModelStatus

_UNSUPPORTED = dict.fromkeys(("chat_template", "mm_processor_kwargs"))
_COUNT_ONLY = GenerateKwargs(max_tokens=0)


class _TextRequest(Struct, kw_only=True):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class _ChatRequest(Struct, kw_only=True):
    model: str | None = None
    messages: list[Json]
    add_special_tokens: bool = False  # besides those that the chat template writes
    return_token_strs: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None


class _DetokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


class _SpecialTokens(NamedTuple):
    """The ids that a tokenizer puts around every text."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


async def tokenize(body: Json, context: RequestContext) -> Json:
    request: _TextRequest | _ChatRequest
    if body.get("messages") is None:
        request = parse_fields(_TextRequest, body, context, {})
        model = await context.client.opened_model(request.model)
        tokens = await _text_tokens(request, model, context)
    else:
        request = parse_fields(_ChatRequest, body, context, _UNSUPPORTED)
        model = await context.client.opened_model(request.model)
        tokens = await _chat_tokens(request, model, context)
    return {
        "count": len(tokens),
        "max_model_len": model.context,
        "tokens": tokens,
        "token_strs": await _spellings(tokens, model, context) if request.return_token_strs else None,
    }


async def detokenize(body: Json, context: RequestContext) -> Json:
    request = parse_fields(_DetokenizeRequest, body, context, {})
    model = await context.client.opened_model(request.model)
    return {"prompt": await context.client.detokenize(request.tokens, model=model.id)}


async def tokenizer_info(body: Json, context: RequestContext) -> Json:
    """Clients look for the key `eos_token`, so it is there even if the tokenizer has none."""
    model = await context.client.opened_model(body.get("model"))
    tokenizer = await context.client.tokenizer_info(model=model.id)
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": None,
        **tokenizer.special_tokens,
        "chat_template": tokenizer.chat_template,
        "model_max_length": model.context,
    }


async def _text_tokens(request: _TextRequest, model: ModelStatus, context: RequestContext) -> tuple[int, ...]:
    tokens = await _encode(request.prompt, model, context)
    if request.add_special_tokens:
        return tokens
    special = await _special_tokens(model, context)
    return tokens[len(special.before) : len(tokens) - len(special.after)]


async def _chat_tokens(request: _ChatRequest, model: ModelStatus, context: RequestContext) -> tuple[int, ...]:
    if request.add_generation_prompt == request.continue_final_message:
        raise InvalidRequestError("Exactly one of add_generation_prompt and continue_final_message must be true.")
    keywords = _COUNT_ONLY | {"tools": request.tools, "chat_template_kwargs": request.chat_template_kwargs}
    chat = CompletionRequest(prompts=[request.messages], keywords=keywords, continues=request.continue_final_message)
    tokens = (await context.start(model, chat)).prompt_ids()
    special = await _special_tokens(model, context) if request.add_special_tokens else _SpecialTokens()
    return (*special.before, *tokens, *special.after)


async def _encode(text: str, model: ModelStatus, context: RequestContext) -> tuple[int, ...]:
    """With the special tokens."""
    with closing(context.another()) as own:
        try:
            return (await own.start(model, CompletionRequest(prompts=[text], keywords=_COUNT_ONLY))).prompt_ids()
        except InvalidRequestError:
            if text:
                raise
            return ()  # the broker refuses a prompt of no tokens


async def _special_tokens(model: ModelStatus, context: RequestContext) -> _SpecialTokens:
    """They are all that an empty text has. A word shows which of them come first."""
    alone = await _encode("", model, context)
    if not alone:
        return _SpecialTokens()
    pairs = zip(alone, await _encode("a", model, context), strict=False)
    before = tuple(token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return _SpecialTokens(before, after=alone[len(before) :])


async def _spellings(tokens: tuple[int, ...], model: ModelStatus, context: RequestContext) -> list[str]:
    """The broker spells the first token of each prompt."""
    distinct = list(set(tokens))
    spelt = {}
    for start in range(0, len(distinct), MAX_CHOICES):
        prompts = [[token] for token in distinct[start : start + MAX_CHOICES]]
        with closing(context.another()) as own:
            completion = await own.start(model, CompletionRequest(prompts=prompts, keywords=_COUNT_ONLY, spell=True))
            for generation in completion.generations:
                assert generation.started
                spelt[generation.started.prompt[0]] = generation.started.spelling.decode(errors="backslashreplace")
    return [spelt[token] for token in tokens]
