"""Which worker holds which layers. Pure functions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from msgspec.structs import replace

from shardctl.shared.model import BYTES_PER_WEIGHT, Dtype, Model, ServedDtype, ShardSpec
from shardctl.shared.units import format_bytes

_BISECTIONS = 24
_SHORTEST_USEFUL_CONTEXT = 128


@dataclass(frozen=True)
class Candidate:
    name: str
    memory_bytes: int
    held: ShardSpec | None = None


Plan = dict[str, ShardSpec]  # by worker, in pipeline order


@lru_cache(maxsize=32)  # while a model does not fit, the same question comes at every tick
def place(model: Model, candidates: tuple[Candidate, ...], stages: int) -> Plan | None:
    """Use `stages` workers; more if the model needs them, and fewer if there are no more to be had."""
    most = min(len(candidates), model.architecture.layers)
    wanted = min(stages, most)
    held = already_held(model, candidates)
    if held and len(held) == wanted:
        return held
    for count in [*range(max(wanted, 1), most + 1), *range(wanted - 1, 0, -1)]:
        for team in _teams(candidates, count):
            if plan := _split(model, team):
                return plan
    return None


def already_held(model: Model, candidates: tuple[Candidate, ...]) -> Plan | None:
    """The plan that needs no loading, if the shards that workers hold add up to the model."""
    reaching: dict[int, Plan] = {0: {}}
    holders = [(c.held, c.name) for c in candidates if c.held and c.held.memory_bytes <= c.memory_bytes]
    for held, name in sorted(holders, key=lambda holder: holder[0].start):
        if held.start in reaching:
            reaching[held.end] = reaching[held.start] | {name: held}
    return reaching.get(model.architecture.layers)


def _teams(candidates: tuple[Candidate, ...], count: int) -> Iterator[list[Candidate]]:
    """First those that hold some of the model, in the order they hold it, so that the fewest weights move."""
    largest = sorted(candidates, key=lambda c: (-c.memory_bytes, c.name))
    team = sorted(largest, key=lambda c: c.held is None)[:count]
    holders = sorted((c for c in team if c.held), key=lambda c: c.held.start if c.held else 0)
    newcomers = [c for c in team if not c.held]
    gap = _first_gap([c.held for c in holders if c.held])
    yield holders[:gap] + newcomers + holders[gap:]
    # The ends carry the embedding and the head, so they go to the two largest.
    yield [largest[0], *largest[2:count], *largest[1 : min(count, 2)]]


def _first_gap(held: list[ShardSpec]) -> int:
    ends = [0, *(spec.end for spec in held)]
    return next((index for index, spec in enumerate(held) if spec.start > ends[index]), len(held))


def _split(model: Model, team: list[Candidate]) -> Plan | None:
    """Share the work in proportion to memory, by finding the lowest share that suffices."""
    low, high = 0.0, 1.0
    best = _fill(model, team, high)
    for _ in range(_BISECTIONS if best else 0):
        share = (low + high) / 2
        if plan := _fill(model, team, share):
            best, high = plan, share
        else:
            low = share
    return best


def _fill(model: Model, team: list[Candidate], share: float) -> Plan | None:
    """Give each worker in turn all it can take within that share of its memory, and at least one layer."""
    layers, start, plan = model.architecture.layers, 0, {}
    for index, worker in enumerate(team):
        following = len(team) - 1 - index
        ends = range(layers - following, start, -1) if following else [layers]
        for spec in (ShardSpec(model, start, end) for end in ends):
            within_share = _work(spec) <= share * worker.memory_bytes or spec.end == start + 1
            if within_share and spec.memory_bytes <= worker.memory_bytes:
                plan[worker.name], start = spec, spec.end
                break
        else:
            return None
    return plan


def _work(spec: ShardSpec) -> float:
    """Between the weights that a token of a prompt reads and those that a new token does, which include the head."""
    return (spec.layer_bytes + spec.streamed_bytes) / 2


@lru_cache(maxsize=32)
def explain_shortfall(model: Model, candidates: tuple[Candidate, ...]) -> str:
    """Say by how much the model does not fit, and which options would make it."""
    whole = ShardSpec(model, 0, model.architecture.layers)
    memory = sum(candidate.memory_bytes for candidate in candidates)
    workers = "its one worker has" if len(candidates) == 1 else f"its {len(candidates)} workers have"
    unevenly = ", which does not divide into whole layers" if memory >= whole.memory_bytes else ""
    remedies = ["Add a worker or memory", *_options_that_fit(model, candidates)]
    return (
        f"needs {format_bytes(whole.memory_bytes)} ({format_bytes(whole.weight_bytes)} of {model.dtype} weights, "
        f"{format_bytes(whole.kv_bytes)} of KV cache and {format_bytes(whole.scratch_bytes)} of scratch), but "
        f"{workers} {format_bytes(memory)}{unevenly}. {', or use '.join(remedies)}."
    )


def _options_that_fit(model: Model, candidates: tuple[Candidate, ...]) -> list[str]:
    quantised: tuple[Dtype, ...] = ("q8", "q4")
    smaller = [dtype for dtype in quantised if BYTES_PER_WEIGHT[dtype] < BYTES_PER_WEIGHT[model.dtype]]
    halved = (model.context >> shift for shift in range(1, model.context.bit_length()))
    shorter = [context for context in halved if context >= _SHORTEST_USEFUL_CONTEXT]

    def fits(dtype: ServedDtype, context: int) -> bool:
        kv_tokens = model.kv_tokens * context // model.context
        measured = model.measured if dtype == model.dtype else None
        other = replace(model, dtype=dtype, context=context, kv_tokens=kv_tokens, measured=measured)
        return place(other, candidates, 1) is not None

    by_context = [f"--context {context}" for context in shorter if fits(model.dtype, context)]
    by_dtype = [f"--dtype {dtype}" for dtype in smaller if fits(dtype, model.context)]
    by_both = (f"--dtype {d} --context {c}" for d in smaller for c in shorter if fits(d, c))
    return by_context[:1] + by_dtype[:1] or list(by_both)[:1]
