"""Turns what a client submitted into token ids and sampling parameters, or says what is wrong with it."""

import secrets
from typing import Any, Protocol

from shardctl.broker.core.library import Prepared
from shardctl.broker.text.detokenizer import Detokenizer
from shardctl.shared.codec import Frame, decode_body
from shardctl.shared.errors import ContextLengthError, InvalidRequestError, ModelError
from shardctl.shared.model import Model
from shardctl.shared.options import MAX_COUNTED_TOKENS, Options
from shardctl.shared.steps import Sampling


class Vocabulary(Protocol):
    end_tokens: frozenset[int]
    longest_token: int

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]: ...

    def bytes_of(self, token: int) -> bytes: ...


class PromptReader:
    def __init__(self, model: Model, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary

    def prepare(self, body: Frame, options: Options) -> Prepared:
        model, vocabulary, sent = self._model, self._vocabulary, decode_body(body)
        if sent.version not in (None, model.version):
            raise ModelError("The broker came back with another version of the model, so this answer cannot go on.")
        is_computed = options.max_tokens != 0 or options.echo
        limit = model.context if is_computed else max(model.context, MAX_COUNTED_TOKENS)
        prompt = self._tokenize(sent.prompt, 0 if is_computed else limit)
        if not prompt:
            raise InvalidRequestError("The prompt is empty.")
        generated = sent.received[len(prompt) - 1 if options.echo else 0 :]
        answer = max(len(generated), options.max_tokens != 0)
        if len(prompt) + answer > limit or len(generated) > model.context:
            raise self._too_long(f"{len(prompt):,} tokens", " with the answer" if answer else "")
        self._check_ids("The prompt", [*prompt, *sent.received])
        self._check_ids("logit_bias", [token for token, _ in options.logit_bias])

        text = Detokenizer(vocabulary.bytes_of, options.stop, prompt)
        for token in generated:
            text.push(token)
        received = None if sent.version is None else list(sent.received)
        end_tokens = frozenset() if options.ignore_eos else vocabulary.end_tokens
        return Prepared(model, prompt, received, _sampling(options), end_tokens, text)

    def _tokenize(self, prompt: object, characters_allowed: int) -> list[int]:
        def check_size(characters: int, at_least: int = 0) -> None:
            """Spares the seconds of tokenizing what cannot fit. Each message takes a token at least."""
            at_least += characters // self._vocabulary.longest_token
            if at_least > self._model.context and characters > characters_allowed:
                raise self._too_long(f"{characters:,} characters, at least {at_least:,} tokens")

        match prompt:
            case str():
                check_size(len(prompt))
                return self._vocabulary.encode(prompt)
            case list() if all(type(token) is int for token in prompt):
                return prompt
            case list() if all(isinstance(message, dict) for message in prompt):
                for number, message in enumerate(prompt, 1):
                    if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
                        raise InvalidRequestError(f"Message {number} needs a `role` and a `content`, both strings.")
                check_size(sum(len(message["role"]) + len(message["content"]) for message in prompt), len(prompt))
                return self._vocabulary.encode_chat(prompt)
        raise InvalidRequestError("The prompt must be a string, a list of messages or a list of token ids.")

    def _too_long(self, size: str, beside: str = "") -> ContextLengthError:
        return ContextLengthError(
            f"The prompt has {size}, and the context holds {self._model.context:,}{beside}. Shorten it, or serve the "
            "model with a larger --context."
        )

    def _check_ids(self, where: str, tokens: list[int]) -> None:
        size = self._model.architecture.vocabulary
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise InvalidRequestError(f"{where} has the token id {token}; this model's go from 0 to {size - 1:,}.")


def _sampling(options: Options) -> Sampling:
    return Sampling(
        seed=secrets.randbits(31) if options.seed is None else options.seed,
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=options.logit_bias,
    )
