"""Four seeded streams, with something done to the cluster in the middle of them."""

from concurrent.futures import ThreadPoolExecutor

from tests.processes import READY_SECONDS, wait_until

STREAMS = 4
TOKENS = 24


def answer(client, fault=lambda: None, at_token=10, **options):
    """Return each stream's tokens, logprobs and text. `fault` is called when the first has `at_token` tokens."""

    def follow(stream):
        prompt = [{"role": "user", "content": f"Tell me a story about the number {stream}."}]
        events = []
        settings = {"seed": stream, "temperature": 0.9, "max_tokens": TOKENS, "ignore_eos": True} | options
        for event in client.stream(prompt, **settings):
            events.append((event.token, event.logprob, event.text))
            if stream == 0 and len(events) == at_token:
                fault()
        return events

    with ThreadPoolExecutor(STREAMS) as pool:
        return list(pool.map(follow, range(STREAMS)))


def stages(client):
    """The workers' names, in pipeline order."""
    return [shard["worker"] for shard in client.status()["models"][0]["shards"]]


def wait_for_stages(client, count):
    client.wait_ready(READY_SECONDS)
    wait_until(lambda: len(stages(client)) == count, READY_SECONDS)
    client.wait_ready(READY_SECONDS)


def totals(client):
    return client.status()["totals"]


def is_empty(client):
    """Whether no request is left, and no worker holds a sequence."""
    status = client.status()
    return status["requests"] == {"running": 0, "queued": 0} and not any(w["sequences"] for w in status["workers"])
