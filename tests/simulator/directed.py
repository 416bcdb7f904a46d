"""Shorthands for tests that direct a cluster themselves."""

from dataclasses import fields
from itertools import pairwise
from random import Random

from shardctl.broker.core.settings import BrokerSettings
from tests.simulator.cluster import Cluster, Setup
from tests.simulator.scenario import random_tokens
from tests.simulator.verdict import check_answer


def start(workers, **keywords):
    """A cluster with a stage on each worker, unless `stages` is given. Keywords set Setup and BrokerSettings."""
    settings = {field.name: keywords.pop(field.name) for field in fields(BrokerSettings) if field.name in keywords}
    settings = BrokerSettings(**{"min_workers": workers or 1} | settings)
    return Cluster(Setup(**{"workers": workers, "stages": workers or None, "settings": settings} | keywords))


def ready(workers, **keywords):
    cluster = start(workers, **keywords)
    cluster.run_until(lambda: cluster.pipeline and cluster.pipeline.is_ready, what="the model")
    return cluster


def planned(workers, **keywords):
    """A cluster that is left to the planner, once all its replicas are ready."""
    cluster = ready(workers, stages=None, replicas=None, **keywords)
    cluster.run_for(3)
    return cluster


def placement(cluster, name="toy"):
    model = next(model for model in cluster.status().models if model.id == name)
    return [(shard.worker, shard.replica) for shard in model.shards]


def prompt(length, variant=0):
    """Each variant begins differently, so that they share no prefix."""
    return (1 + variant % 25, *random_tokens(Random(variant), length - 1))


def generate(client, tokens, prompt_ids=(1, 2, 3), **options):
    """Ask for exactly so many tokens."""
    return client.ask(prompt_ids, max_tokens=tokens, ignore_eos=True, **options)


def reach(cluster, tokens, *generations):
    cluster.run_until(lambda: all(len(generation.tokens) >= tokens for generation in generations), what="tokens")


def complete(cluster, *generations, within=120.0):
    """Wait for the answers, and require that they are right."""
    cluster.finish(*generations, within=within)
    for generation in generations:
        check_answer(generation)


def cached_tokens(cluster, client, prompt_ids, tokens=2, **options):
    generation = generate(client, tokens, prompt_ids, **options)
    complete(cluster, generation)
    return generation.reply().usage.cached_tokens


def longest_pause(generation):
    return max(later - earlier for earlier, later in pairwise(generation.times))


def seconds_taken(generation):
    return generation.ended_at - generation.asked_at
