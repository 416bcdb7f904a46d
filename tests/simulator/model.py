"""A toy model whose every token depends on the whole prefix and on every layer, and the answers it must give."""

import codecs
import struct
import zlib
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from unittest import mock

from msgspec.structs import replace

from shardctl.broker.text.sampling_defaults import SamplingDefaults
from shardctl.broker.text.tool_call_formats import FALLBACK
from shardctl.shared.models import bounded_state
from shardctl.shared.models.blocks import GatedDelta, Mlp
from shardctl.shared.models.pooling import Pooling
from shardctl.shared.models.spec import Model, ShardSpec, Source
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.answer_format import AnswerFormat
from shardctl.shared.protocol.codec import encode_body
from shardctl.shared.protocol.messages import Body
from tests.models import llama_shaped, with_layers
from tests.simulator.pictures import expected_input, toy_tower

LAYERS = 6
LETTERS = "abcdefgh "
# End-of-text, letters, longer pieces for stop strings to straddle, and characters cut into bytes.
PIECES = [b"", *(letter.encode() for letter in LETTERS), b"ab", b"abc", b"cd", b"de ", b" a", b"hg", b"fed", b"ba"]
PIECES += [b"\xc3", b"\xa9", b"\xe4\xbd", b"\xa0", "好".encode(), b"gg", b"e f", b"ca", b"bad", b"h a", b"dd", b"ef"]
END_OF_TEXT = 0
POISON = len(PIECES)  # never sampled; an engine that is given it raises

# A model of text alone, two that take pictures, and two that embed.
KINDS = ("text", "causal tower", "bidirectional tower", "embedding decoder", "embedding encoder")

_MODULUS = 2**24 - 3  # a state crosses between stages as a float32


def toy_model(context, kv_tokens, mixers=("full",), kind="text"):
    """Its MLP is wide so that, for the planner as in the simulator, a step's time hardly depends on the context.

    Its layers have the `mixers` in turn. Those change what a shard must hold, but not the answers.
    """
    architecture = llama_shaped(LAYERS, 1, 1, 1, 8, 1 << 16, POISON + 1, 4096)
    layer = architecture.layers[0]
    blocks = {
        "full": layer.mixer,
        "sliding": replace(layer.mixer, window=context // 4),
        "recurrent": GatedDelta(key_heads=1, value_heads=1, key_dim=8, value_dim=8, conv_size=2),
    }
    layers = [replace(layer, mixer=blocks[mixer]) for mixer in islice(cycle(mixers), LAYERS)]
    if "embedding" in kind:
        architecture = replace(architecture, pooling=Pooling("last", width=1), is_encoder="encoder" in kind)
    model = Model(Source("toy", "v1"), architecture, "f32", context, kv_tokens, tower=_tower_of(kind))
    return with_layers(model, layers)


def _tower_of(kind):
    return toy_tower("bidirectional" in kind) if "tower" in kind else None


def toy_draft(target, mixers):
    """It computes the same states at a tenth of the cost, and `draft_pick` makes it wrong now and then."""
    model = toy_model(target.context + 64, 2 * target.kv_tokens + 128, mixers)
    layers = [replace(layer, feed_forward=Mlp(1 << 12)) for layer in model.architecture.layers]
    return replace(with_layers(model, layers), source=Source("draft", "v1"), drafts_for="toy")


def smallest_state_budget():
    """A context in which the toy's states, small as they are, get no more room than a large model's: 8 of them."""
    return mock.patch.object(bounded_state, "_SMALL_BYTES", 0)


def memory_to_share(model, workers):
    """The bytes that each of so many workers needs to hold the model between them."""
    each = -(-LAYERS // workers)
    limits = Limits().with_room_for(model.whole_rows)
    return max(ShardSpec(model, start, start + each, limits=limits).memory_bytes for start in range(LAYERS - each + 1))


class Vocabulary:
    end_tokens = frozenset({END_OF_TEXT})
    longest_token = 3
    thinking_format = None
    adds_first_space = False
    has_chat_template = True
    call_format = FALLBACK
    fill_in_format = None
    sampling_defaults = SamplingDefaults("simulated", {})

    def encode(self, text):
        return [1 + LETTERS.index(letter) for letter in text]

    def bytes_of(self, token):
        return PIECES[token] if token < POISON else b""

    spelling_of = bytes_of

    def grammar(self, answer_format, thinking, size):
        return ToyGrammar()


@dataclass
class ToyGrammar:
    taken: tuple = ()

    def advance(self, tokens):
        for token in tokens:
            assert token in allowed_after(self.taken), f"the grammar does not allow {token} after {self.taken}"
            self.taken += (token,)
        return sum(1 << token for token in allowed_after(self.taken)).to_bytes(4, "little")

    def copy(self):
        return ToyGrammar(self.taken)


def allowed_after(answer):
    """The grammar: it depends on all of the answer so far, and every third token is forced."""
    key = hash(tuple(answer))
    only = 1 + key % (POISON - 1)
    return [token for token in range(POISON) if token == only or (key % 3 and (key + token) % 5)]


def cross_layers(layers, before, value):
    """The state of each layer at a position, from its input and those at the position before."""
    states = []
    for layer, earlier in zip(layers, before, strict=True):
        value = hash((layer, earlier, value)) % _MODULUS  # of ints, so the same in every process
        states.append(value)
    return states


def pick(state, seed, position, history, prompt_length, allowed=None):
    """`history` is empty unless a penalty needs it."""
    token = hash((state, seed, position, *history, prompt_length if history else 0)) % POISON
    return token if not allowed or token in allowed else allowed[token % len(allowed)]


def draft_pick(state, token):
    return token if state % 6 else (token + 1) % POISON


def score(state, token, top_logprobs):
    return -((state + token) % _MODULUS) / _MODULUS, tuple(
        ((state + rank) % POISON, -1.0 - rank) for rank in range(top_logprobs)
    )


def seed_for(body):
    """Stands in for a random seed. A resumed request has another body, so it gets another unless it names its own."""
    return zlib.crc32(body)


def answer_format(is_guided):
    return AnswerFormat(json_schema={} if is_guided else None)


@dataclass(frozen=True)
class Answer:
    tokens: list  # of (token, logprob, top)
    text: str
    reason: str
    stop: str | None = None
    vector: bytes = b""


@lru_cache(maxsize=256)
def expected_answer(prompt, options, context, is_guided=False, pictures=(), kind="text"):
    """Computed directly: no cache, no stages, and none of the code under test. None if it cannot fit."""
    body = Body(prompt, form=answer_format(is_guided), pictures=tuple(map(bytes, pictures)))
    seed = seed_for(encode_body(body)) if options.seed is None else options.seed
    tokens = Vocabulary().encode(prompt) if isinstance(prompt, str) else list(prompt)
    prompt_length = len(tokens)
    if options.embed:
        return _expected_vector(tokens) if prompt_length <= context else None
    if options.max_tokens == 0 and not options.echo:  # it is only tokenized
        return Answer([], "", "length")
    if prompt_length + (options.max_tokens != 0) > context:
        return None
    end = context if options.max_tokens is None else min(context, prompt_length + options.max_tokens)
    is_penalized = (options.repetition_penalty or 1, options.presence_penalty, options.frequency_penalty) != (1, 0, 0)
    states, reported, spelt, text = [0] * LAYERS, [], b"", ""
    for position in range(1, end):
        value = tokens[position - 1]
        if pictures:
            value = expected_input(value, position - 1, pictures, _tower_of(kind))
        states = cross_layers(range(LAYERS), states, value)
        if position >= prompt_length:
            allowed = allowed_after(tokens[prompt_length:]) if is_guided else None
            token = pick(states[-1], seed, position, tokens if is_penalized else (), prompt_length, allowed)
            if token == END_OF_TEXT and (is_guided or not options.ignore_eos):
                return Answer(reported, text, "stop")
            tokens.append(token)
            spelt += PIECES[token]
            text = codecs.utf_8_decode(spelt, "replace", False)[0]
        if position >= prompt_length or options.echo:
            reported.append((tokens[position], *score(states[-1], tokens[position], options.top_logprobs)))
        if stops := [stop for stop in options.stop if stop in text]:
            stop = min(stops, key=lambda stop: (text.index(stop) + len(stop), -len(stop)))
            return Answer(reported, text[: text.index(stop)], "stop", stop)
    return Answer(reported, text, "length")


def _expected_vector(tokens):
    states = [0] * LAYERS
    for token in tokens:
        states = cross_layers(range(LAYERS), states, token)
    return Answer([], "", "stop", vector=struct.pack("<f", states[-1]))
