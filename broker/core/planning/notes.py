"""How a model is served otherwise than its user would expect, in words."""

from shardctl.shared.byte_sizes import format_bytes
from shardctl.shared.models.spec import Model


def join(*notes: str | None) -> str | None:
    return " ".join(filter(None, notes)) or None


def about(model: Model) -> str | None:
    return join(fallback(model), widening(model))


def fallback(model: Model) -> str | None:
    full = model.at_full_context
    if model.context < full.context:
        change = f"context has fallen back from {full.context:,} to {model.context:,}"
    elif model.kv_tokens < full.kv_tokens:
        change = f"KV cache has fallen back from {full.kv_tokens:,} to {model.kv_tokens:,}"
    else:
        return None
    return f"The {change} tokens, to save memory. Add memory, or insist with --context."


def widening(model: Model) -> str | None:
    if not model.widened:
        return None
    types = ", ".join(each.stored_type for each in model.widened)
    dtypes = " and ".join(dict.fromkeys(each.dtype for each in model.widened))
    stored = format_bytes(sum(each.stored_bytes for each in model.widened))
    held = format_bytes(sum(each.held_bytes for each in model.widened))
    return f"Its weights in {types} have no kernels, so they are widened to {dtypes} at load, from {stored} to {held}."
