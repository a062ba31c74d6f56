"""Telling from its headers that a request may come from a web page, and not from its user."""

import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

RawHeaders = Mapping[bytes, bytes]

_FORWARDING_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip", b"via")


def is_from_another_site(headers: RawHeaders) -> bool:
    if b"sec-fetch-site" in headers:
        return headers[b"sec-fetch-site"] not in (b"same-origin", b"none")
    # Over plain HTTP beyond loopback, browsers send only this.
    if b"origin" in headers:
        host = headers[b"origin"].partition(b"://")[2]
        return host not in (headers.get(b"host"), headers.get(b"x-forwarded-host"))
    return False


def is_direct_and_local(peer: str, headers: RawHeaders) -> bool:
    # The Host check stops DNS rebinding; a proxy on this machine makes every peer loopback.
    return is_loopback(peer) and is_loopback(_host(headers)[0]) and not _is_forwarded(headers)


def may_be_relayed(headers: RawHeaders) -> bool:
    """Whether the Unix socket's peer may be a proxy or `ssh -L`, whose uid is not the caller's."""
    if b"origin" in headers or b"sec-fetch-site" in headers or _is_forwarded(headers):
        return True
    name, port = _host(headers)
    return port is not None and not is_loopback(name)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _is_forwarded(headers: RawHeaders) -> bool:
    return not headers.keys().isdisjoint(_FORWARDING_HEADERS)


def _host(headers: RawHeaders) -> tuple[str, int | None]:
    try:
        parts = urlsplit("//" + headers.get(b"host", b"").decode("latin-1"))
        return parts.hostname or "", parts.port
    except ValueError:
        return "", 0
