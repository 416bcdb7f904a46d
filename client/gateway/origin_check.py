"""Keeps web pages elsewhere from using a gateway that asks for no key, and from operating any."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shardctl.client.gateway.errors import HttpError


def check_origin(headers: Headers, allowed: tuple[str, ...]) -> None:
    """Refuse a foreign Host or Origin. A page can send to loopback, and by DNS rebinding read the answers too."""
    host = headers.get("host", "")
    name = _hostname(f"//{host}")
    allowed_names = {_hostname(origin) for origin in allowed} - {""}
    if not _is_loopback(name) and name not in allowed_names:
        raise HttpError(
            403,
            f"This gateway answers only as localhost, not as {host!r:.80}. Start it with --require-key to reach it "
            "under other names.",
        )
    origin = headers.get("origin")
    if origin not in (None, f"http://{host}", f"https://{host}", *allowed) and "*" not in allowed:
        raise HttpError(403, f"Pages at {origin!r:.80} may not use this gateway. Admit them with --allow-origin.")


def is_from_another_origin(headers: Headers) -> bool:
    """Whether a browser sent it for a page that is not the gateway's own. Not every GET says its origin."""
    host = headers.get("host", "")
    has_own_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
    return not has_own_origin or headers.get("sec-fetch-site") in ("same-site", "cross-site")


def is_from_this_machine(headers: Headers) -> bool:
    """For a request that came over loopback: whether it shows no sign of a proxy, or of a name that leads here."""
    is_forwarded = any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip"))
    return _is_loopback(_hostname(f"//{headers.get('host', '')}")) and not is_forwarded


def _hostname(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_loopback(name: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")
