"""Downloading an image, within limits on where from, how long and how much."""

from __future__ import annotations

import http.client
import ipaddress
import math
import os
import re
import socket
import threading
import urllib.request
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from nbinfer._version import __version__
from nbinfer.errors import ConfigError, PromptError

_MOST_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_TIMEOUT_VARIABLES = ("LMDEPLOY_IMAGE_FETCH_TIMEOUT", "LMDEPLOY_FETCH_TIMEOUT")
_DEFAULT_TIMEOUT = 10.0


def checked_host(url: str, allowed_domains: Collection[str] | None) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username is not None:
        raise ValueError("only http and https URLs with a host and without a login are followed")
    if allowed_domains is not None and parts.hostname not in {domain.lower() for domain in allowed_domains}:
        raise ValueError(f"{parts.hostname} is not in allowed_media_domains")
    return parts.hostname


def check_address(text: str, public_only: bool) -> bool:
    """Whether it is public. Link-local addresses, where clouds keep credentials, are always refused."""
    address = ipaddress.ip_address(text)
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_link_local or address.is_multicast or (public_only and not address.is_global):
        raise ValueError(f"{address} is not a public address")
    return address.is_global


def fetch(url: str, allowed_domains: Collection[str] | None, most_bytes: int) -> bytes:
    seconds = _timeout()
    handler = _GuardedHandler(seconds)
    try:
        with handler.cleanup:
            content = _follow(url, allowed_domains, handler, most_bytes)
        if not handler.expired:
            return content
    except (OSError, ValueError, http.client.HTTPException) as error:
        if not (handler.expired or isinstance(getattr(error, "reason", error), TimeoutError)):
            raise PromptError(f"The image {_shown(url)} cannot be downloaded: {error}.") from None
    raise PromptError(f"The image {_shown(url)} took over {seconds:g} s. {_TIMEOUT_VARIABLES[0]} sets that limit.")


def _follow(url: str, allowed_domains: Collection[str] | None, handler: _GuardedHandler, most_bytes: int) -> bytes:
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(handler)
    opener.addheaders = [("User-Agent", f"nbinfer/{__version__}")]
    for _ in range(_MOST_REDIRECTS + 1):
        url = quote(url, safe="%/:=&?~#+!$,;'@()*[]")
        handler.resolve(checked_host(url, allowed_domains))
        with opener.open(url, timeout=handler.seconds) as response:
            if response.status in _REDIRECTS and "Location" in response.headers:
                url = urljoin(url, response.headers["Location"])
                continue
            if response.status != 200:
                raise ValueError(f"the server answered {response.status} {response.reason}")
            content: bytes = response.read(most_bytes + 1)
            if len(content) > most_bytes:
                raise ValueError(f"it is larger than {most_bytes >> 20} MiB")
            return content
    raise ValueError(f"it is redirected more than {_MOST_REDIRECTS} times")


class _GuardedHandler(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """Connects only to addresses that it has checked, and cuts its connections when the time is up.

    HTTP libraries do neither: their timeouts limit each read, so a slow server could hold a download for ever.
    """

    def __init__(self, seconds: float) -> None:
        urllib.request.HTTPSHandler.__init__(self)
        self.seconds, self.expired, self.cleanup = seconds, False, ExitStack()
        self._public_only, self._host = False, ""
        self._addresses: list[str] = []
        self._sockets: list[socket.socket] = []
        timer = threading.Timer(seconds, self._expire)
        timer.start()
        self.cleanup.callback(timer.cancel)

    def resolve(self, host: str) -> None:
        self._host, self._addresses = host, []
        with suppress(socket.gaierror):  # a proxy may still know it
            self._addresses = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
        # A public server may not redirect into the private network.
        self._public_only |= any([check_address(address, self._public_only) for address in self._addresses])  # noqa: C419

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> http.client.HTTPResponse:
        kind = _PinnedTlsConnection if http_class is http.client.HTTPSConnection else _PinnedConnection
        return super().do_open(partial(kind.of, self), req, **options)

    def addresses_of(self, host: str) -> list[str]:
        """Only those that were checked, since a second look-up might give others. A proxy is the user's own choice."""
        return [host] if host.lower() != self._host and urllib.request.getproxies() else self._addresses

    def watch(self, connected: socket.socket) -> None:
        self._sockets.append(self.cleanup.enter_context(connected.dup()))  # TLS takes over the original
        if self.expired:
            self._expire()

    def _expire(self) -> None:
        self.expired = True
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class _PinnedConnection(http.client.HTTPConnection):
    """Connects to the handler's addresses, while the Host header and the certificate's check keep the host's name."""

    handler: _GuardedHandler

    @classmethod
    def of(cls, handler: _GuardedHandler, /, host: str, **options: Any) -> http.client.HTTPConnection:
        connection = cls(host, **options)
        connection.handler = handler
        return connection

    def connect(self) -> None:
        name, error = self.host, OSError(f"the host {self.host} is unknown")
        for address in self.handler.addresses_of(name):
            try:
                self.host = address
                super().connect()
                return self.handler.watch(self.sock)
            except OSError as failure:
                error = failure
            finally:
                self.host = name
        raise error


class _PinnedTlsConnection(http.client.HTTPSConnection, _PinnedConnection):
    """In this order of bases, TLS starts on the pinned socket."""


def _timeout() -> float:
    name = next((name for name in _TIMEOUT_VARIABLES if os.environ.get(name)), None)
    if name is None:
        return _DEFAULT_TIMEOUT
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ[name])) < math.inf:
            return seconds
    raise ConfigError(f"{name}={os.environ[name]!r} must be a number of seconds above 0.")


def _shown(url: str) -> str:
    """Without the query or login, which may hold a secret."""
    return re.sub(r"^([^/]*//)[^/]*@", r"\1", url.partition("?")[0])[:200]
