"""A Hugging Face hub on loopback, which can also be a poor mirror, ask for a token, fail or hang."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from nbinfer import ModelError
from nbinfer.model.source.hub import fetch

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(?:revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def cached_model(name):
    """A real model's folder. The real hub is asked only if the cache lacks it."""
    with suppress(ModelError):
        return fetch(name, None, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_HUB_OFFLINE")
        return fetch(name, None, None)


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


class MockHub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.asked, self.downloaded, self._revisions = [], [], {}
        self.faults = {}  # from a pattern of paths to their status, or to None for no answer
        self.token = None
        self.ended = threading.Event()

    def push(self, repository, files):
        commit = hashlib.sha1(f"{repository} {len(self._revisions)}".encode()).hexdigest()
        self._revisions[repository, "main"] = self._revisions[repository, commit] = commit, files
        return commit

    def answer(self, path, authorization):
        """The status, the body and further headers."""
        for pattern, status in self.faults.items():
            if re.search(pattern, path):
                if status is None:
                    self.ended.wait()
                return status or 500, b"", {}
        if self.token and authorization != f"Bearer {self.token}":
            return 401, b"", {"X-Error-Code": "GatedRepo"}
        place = _API.match(path) or _FILE.match(path)
        if not place or (place[1], "main") not in self._revisions:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        if not (found := self._revisions.get((place[1], place[2] or "main"))):
            return 404, b"", {"X-Error-Code": "RevisionNotFound"}
        commit, files = found
        if "/tree/" in path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
            return 200, json.dumps(listing).encode(), {}
        if place.re is _API:
            listing = {"id": place[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, json.dumps(listing).encode(), {}
        if (content := files.get(place[3])) is None:
            return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, content, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}

    def handle_error(self, request, address):
        """A client that has given up is no news."""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        status, body, headers = self.server.answer(path, self.headers["Authorization"])
        if status == 200 and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, body = 206, body[int(part[1]) : int(part[2]) + 1]
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        if (body := self.do_HEAD()) and (place := _FILE.match(self.path)) and not self.headers["Range"]:
            self.server.downloaded.append(place[3])
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def running_hub(monkeypatch, cache):
    """It stands for the real one in the environment, with `cache` as HF_HOME."""
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(cache))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "60")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            yield hub
        finally:
            hub.ended.set()
            hub.shutdown()
