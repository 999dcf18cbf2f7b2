"""A remote caller's images. They become bytes here, so that no path or URL of theirs reaches the client's loader."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nbinfer.errors import PromptError
from nbinfer.server.config import ServerConfig
from nbinfer.server.refusal import Refusal
from nbinfer.vl.sources import download, is_data_url, read_image


class Media:
    """Reads the images of one request, which together may be as large as a body."""

    def __init__(self, config: ServerConfig, domains: list[str] | None) -> None:
        self._folder, self._domains = config.allowed_local_media_path, domains
        self._room = config.max_body_bytes

    def read(self, url: str, at: str) -> bytes:
        try:
            content = self._read(url)
        except PromptError as error:
            raise Refusal(f"{at}: {error}", at, code="invalid_image_url") from None
        self._room -= len(content)
        if self._room < 0:
            raise Refusal("The images are over the server's max_body_bytes.", at, status=413, code="too_large")
        return content

    def _read(self, url: str) -> bytes:
        scheme = url[:6].lower().partition(":")[0]
        if is_data_url(url):
            return read_image(url)
        if scheme in ("http", "https") and self._domains:
            return download(url, self._domains, public_only=False)  # the owner may have named a private host
        if scheme == "file" and self._folder:
            return self._read_file(url, Path(self._folder).resolve())
        raise PromptError(
            "Send the image as 'data:image/png;base64,...'. An http(s) URL needs allowed_media_domains to be set, "
            "and a file: URL allowed_local_media_path."
        )

    def _read_file(self, url: str, folder: Path) -> bytes:
        with suppress(OSError, ValueError):
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
            if parts.netloc in ("", "localhost") and path.is_relative_to(folder) and path.is_file():
                with path.open("rb") as file:
                    return file.read(self._room + 1)
        # One message for every cause, so that nobody learns which files exist.
        raise PromptError("This is no file under the server's allowed_local_media_path.")
