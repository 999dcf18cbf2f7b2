"""Who may use a server."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping

from nbinfer.server.config import ServerConfig
from nbinfer.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def bearer_key(headers: Mapping[str, str]) -> str:
    """Empty if there is none. A configured key is never empty."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class AccessControl:
    def __init__(self, config: ServerConfig, is_local: bool) -> None:
        self._digests = [_digest(key) for key in config.api_keys or ()]
        self._origins, self._is_local, self._host = config.allow_origins or [], is_local, config.host.lower()

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        if not self._digests:
            self._keep_out_web_pages(headers)
        elif needs_key:
            given = _digest(bearer_key(headers))
            matches = [hmac.compare_digest(given, digest) for digest in self._digests]
            if not any(matches):
                problem = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
                raise ApiError(problem, status=401, code="invalid_api_key")

    def _keep_out_web_pages(self, headers: Mapping[str, str]) -> None:
        """Any page in the owner's browser can post to loopback, or have its own name point there."""
        host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]").lower()
        if self._is_local and not is_loopback(host) and host != self._host:
            problem = "Without a key, the Host header must name this machine. Behind a proxy or tunnel, set api_keys."
            raise ApiError(problem, status=403, code="invalid_host")
        if (origin := headers.get("origin")) and not {origin, "*"} & set(self._origins):
            raise ApiError(
                "This page's origin is not among the server's allow_origins.", status=403, code="invalid_origin"
            )


def _digest(key: str) -> bytes:
    """All digests are of one length, so that the time of a comparison does not reveal a key's length."""
    return hashlib.sha256(key.encode()).digest()
