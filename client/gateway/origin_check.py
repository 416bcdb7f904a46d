"""Keeps web pages elsewhere from using a gateway that asks for no key."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shardctl.client.gateway.errors import HttpError


def check_origin(headers: Headers, allowed: tuple[str, ...]) -> None:
    """A page can send requests to loopback, and by rebinding its own name to it, read the answers too."""
    host, origin = headers.get("host", ""), headers.get("origin")
    if not _is_loopback(_name(f"//{host}")) and _name(f"//{host}") not in filter(None, map(_name, allowed)):
        raise HttpError(
            403, f"This gateway answers only as localhost, not as {host!r:.80}. Start it with --require-key for that."
        )
    if origin not in (None, f"http://{host}", f"https://{host}", *allowed) and "*" not in allowed:
        raise HttpError(403, f"Pages at {origin!r:.80} may not use this gateway. --allow-origin admits them.")


def presented_key(headers: Headers) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return headers.get("x-api-key") or (token if scheme.lower() == "bearer" else None)


def _name(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
