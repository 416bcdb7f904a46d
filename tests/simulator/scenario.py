"""The cluster and the workload that a seed stands for."""

from dataclasses import dataclass, replace

from shardctl.broker.core.settings import BrokerSettings
from shardctl.shared.models.support import Limits
from shardctl.shared.protocol.options import Options
from tests.simulator.cluster import Setup
from tests.simulator.model import LETTERS, POISON, expected_answer
from tests.simulator.pictures import MAX_ROWS, PLACEHOLDER, Picture

_SENDERS = {}, {"group": "g"}, {"group": "g"}, {"user": "u"}, {"user": "u", "group": "h"}
_UNLIKE_ENGINES = Limits(), Limits(step_tokens=7, sampled_rows=3, sequences=5), Limits(step_tokens=40, sequences=3)
_PICTURE_PLACES = (2, 4), (6, MAX_ROWS), (20, 4)
_BOUNDED_MIXERS = ("recurrent", "full"), ("sliding", "full"), ("sliding",), ("recurrent", "sliding", "full")


@dataclass(frozen=True)
class Ask:
    """`after` counts from the start or, for a second turn, from the end of the ask that it `follows`."""

    client: int
    prompt: str | tuple
    options: dict
    after: float
    follows: int | None = None


def random_setup(random):
    workers, context = random.randint(1, 4), random.choice([24, 48, 48, 96, 96, 320])
    settings = BrokerSettings(
        min_workers=random.choice([1, workers]),
        capacity_wait=20.0,
        step_timeout=random.choice([3.0, 7.0]),
        lease=random.choice([6.0, 10.0]),
        chunk_tokens=random.choice([3, 8, 32, 256]) if context < 100 else random.choice([32, 256]),
        max_backlog=random.choice([6, 16, 1024, 1024]) if context < 100 else 1024,
    )
    needed = random.choice([1, 1, random.randint(1, min(workers, 3))])
    return Setup(
        workers=workers,
        stages=random.choice([None, workers, workers, random.randint(needed, 4)]),
        replicas=random.choice([1, None]),
        optimize=random.choice(["latency", "throughput"]),
        needed=needed,
        limits=random.choices([(Limits(),), (Limits(step_tokens=80),), _UNLIKE_ENGINES], weights=[2, 2, 1])[0],
        context=context,
        kv_tokens=int(context * random.choice([1, 1.25, 2, 8])),
        settings=settings,
        reconnect_timeout=20.0,
        latency=random.choice([0.0001, 0.001, 0.005]),
        load_seconds=random.choice([0.01, 0.2, 1.0]),
        step_seconds=random.choice([0.002, 0.02]),
        token_seconds=random.choice([0.0002, 0.002]),
        stream_loss=random.choice([0, 0.02, 0.3]),
        slow_jobs=random.choice([0, 0.1]),
        bunching=random.choice([0, 0.3]),
    )


def with_bounded_state(random, setup):
    """The same cluster with a model whose state cannot be cut. Short steps make its snapshots many."""
    limits = random.choice([setup.limits, (Limits(step_tokens=max(setup.context // 10, 5)),)])
    return replace(setup, mixers=random.choice(_BOUNDED_MIXERS), limits=limits)


def with_draft_model(random, setup):
    """The same cluster with a draft model, and with the stages and costly rows for which windows in flight pay."""
    workers = max(setup.workers, random.choice([1, 3, 3]))
    return replace(
        setup,
        draft="draft",
        workers=workers,
        stages=random.choice([setup.stages, workers, workers]),
        latency=random.choice([setup.latency, 0.002]),
        draft_mixers=random.choice([("full",), setup.mixers]),
        step_seconds=0.02,
        token_seconds=random.choice([0.0002, 0.01, 0.01]),
        settings=replace(setup.settings, chunk_tokens=random.choice([None, setup.settings.chunk_tokens])),
    )


def random_workload(random, context, has_bounded_state=False):
    clients, shared = random.randint(1, 3), random_tokens(random, context // 3)
    if context > 100 and random.random() < 0.2:  # more requests than an engine has sequences
        return [
            Ask(n % clients, random_tokens(random, 2), {"max_tokens": 2, "seed": n} | _SENDERS[n % 5], 0.0)
            for n in range(80)
        ]
    if has_bounded_state and random.random() < 0.6:
        return _conversations(random, clients, shared, context)
    asks = []
    for _ in range(random.randint(3, 8)):
        options = _options(random)
        if asks and random.random() < 0.25 and (ask := _second_turn(random, asks, options, context)):
            asks.append(ask)
        else:
            after = random.choice([0, 0, random.uniform(0, 1.5)])
            options |= _SENDERS[len(asks) % 5]
            asks.append(Ask(random.randrange(clients), _prompt(random, shared, context), options, after))
    return asks


def one_stream_at_a_time(random, context):
    """Long answers that have the pipeline to themselves, so that several of their windows are in flight."""
    shared = random_tokens(random, context // 6)
    asks = []
    for number in range(random.randint(2, 3)):
        options = _options(random) | {"max_tokens": 40, "ignore_eos": True, "kv_cache": True, "stop": ("abc",)}
        asks.append(Ask(0, shared + random_tokens(random, 2), options, 0.0, number - 1 if number else None))
    return asks


def with_pictures(random, ask):
    """Pictures lie at the same places in every prompt, so that many differ in nothing else."""
    places = [(start, rows) for start, rows in _PICTURE_PLACES if start + rows <= len(ask.prompt)]
    if isinstance(ask.prompt, str) or ask.options.get("echo") or random.random() < 0.2:
        return ask
    prompt = list(ask.prompt)
    for start, rows in places:
        prompt[start : start + rows] = [PLACEHOLDER] * rows
    pictures = tuple(Picture(start, rows, random.choice([0, 0, 1])) for start, rows in places)
    return replace(ask, prompt=tuple(prompt), options=ask.options | {"pictures": pictures})


def as_embedding(ask):
    kept = {name: value for name, value in ask.options.items() if name in ("user", "group", "prefix_cache")}
    return replace(ask, options=kept | {"embed": True})


def _conversations(random, clients, shared, context):
    """Prompts that go on from earlier ones. There may be more at once than the budget has states for."""
    asks = []
    for number in range(random.choice([2, 4, 12])):
        prompt = shared + random_tokens(random, random.randint(1, 4))
        asks.append(Ask(number % clients, prompt, _options(random) | _SENDERS[number % 5], 0.0))
    for _ in range(random.randint(3, 6)):
        follows = random.randrange(len(asks))
        earlier = asks[follows]
        kept = earlier.prompt[: random.choice([len(shared), -1, None])]
        rewritten = Ask(earlier.client, kept + random_tokens(random, context // 8), _options(random), 0.0, follows)
        asks.append(random.choice([rewritten, _second_turn(random, asks, _options(random), context) or rewritten]))
    return asks


def random_tokens(random, count):
    """The last is a letter, so that an answer starts on a whole character."""
    return (*random.choices(range(1, POISON), k=count - 1), random.randint(1, len(LETTERS)))


def _prompt(random, shared, context):
    kind = random.random()
    if kind < 0.1:
        return random_tokens(random, context + random.randint(-4, 1))
    if kind < 0.45:
        return shared[: random.randint(1, len(shared))] + random_tokens(random, random.randint(1, 4))
    if kind < 0.55:
        return shared
    if kind < 0.7:
        return "".join(random.choices(LETTERS, k=random.randint(1, 12)))
    return random_tokens(random, random.randint(1, context // 2))


def _second_turn(random, asks, options, context):
    follows = random.randrange(len(asks))
    first = asks[follows]
    first_options = {name: value for name, value in first.options.items() if name not in ("user", "group")}
    is_guided = first_options.pop("is_guided", False)
    answer = expected_answer(first.prompt, Options(**first_options), context, is_guided)
    if answer is None or isinstance(first.prompt, str) or first.options.get("echo"):
        return None
    prompt = (*first.prompt, *(token for token, _, _ in answer.tokens), *random_tokens(random, 2))
    return Ask(first.client, prompt, options, random.uniform(0, 0.1), follows)


def _options(random):
    options = {"max_tokens": random.choice([0, 1, 6, 12, 12, 20, 20, 30])}
    for chance, name, value in [
        (0.6, "seed", random.getrandbits(40)),
        (0.5, "ignore_eos", True),
        (0.25, "stop", tuple(random.sample(["abc", "dd", "a b", "é", "好", "fe", "gga", "cde"], 2))),
        (0.2, random.choice(["repetition_penalty", "presence_penalty", "frequency_penalty"]), 1.5),
        (0.15, "echo", True),
        (0.1, "top_logprobs", 2),
        (0.1, "prefix_cache", False),
        (0.06, "kv_cache", False),
        (0.1, "speculate", False),
        (0.15, "is_guided", True),
    ]:
        if random.random() < chance:
            options[name] = value
    if not options.get("ignore_eos") and options.get("kv_cache", True) and random.random() < 0.1:
        options["max_tokens"] = None
    return options
