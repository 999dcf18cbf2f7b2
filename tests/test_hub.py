"""Models by name. ModelScope is a stand-in with its real call's signature; the Hugging Face hub is a local server."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from nbinfer import ConfigError, ModelError, Pipeline
from nbinfer.model.hub import fetch
from tests.support import GPTQ, expected_cases

COMMIT = "1" * 40
FILES = {path.name: path.read_bytes() for path in GPTQ.iterdir()} | {"model.pth": b"x", "onnx/config.json": b"{}"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        status, name = 200, path.partition(f"/resolve/{COMMIT}/")[2]
        if "lab/tiny" not in path:
            status, body = 404, b"{}"
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": file, "size": len(data), "oid": tag(data)} for file, data in FILES.items()
            ]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "lab/tiny", "sha": COMMIT, "siblings": [{"rfilename": f} for f in FILES]}).encode()
        else:
            body = FILES[name]
        self.send_response(status)
        for header in {"Content-Length": str(len(body)), "ETag": tag(body), "X-Repo-Commit": COMMIT}.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield server
        server.shutdown()


def works(pipe):
    case = expected_cases(GPTQ)[0]
    with pipe:
        return pipe(case["input_ids"], max_new_tokens=3).token_ids == case["greedy"][:3]


@pytest.mark.slow
def test_a_hub_model_is_downloaded_once_and_only_what_is_needed(hub, tmp_path):
    assert works(Pipeline("lab/tiny", download_dir=tmp_path / "models"))
    assert not any(path.endswith((".pth", "onnx/config.json")) for path in hub.asked)
    hub.asked.clear()
    assert works(Pipeline("lab/tiny", download_dir=tmp_path / "models"))
    assert not hub.asked
    next((tmp_path / "models").rglob("model.safetensors")).unlink()  # as after an interrupted download
    assert works(Pipeline("lab/tiny", download_dir=tmp_path / "models"))


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(hub, monkeypatch):
    monkeypatch.chdir(GPTQ.parent)
    with pytest.raises(ModelError, match=f"not a folder here.*Hugging Face. Did you mean {GPTQ}"):
        Pipeline("qwen2-gptq-int")


@pytest.mark.parametrize("switch", ["True", "1"])
def test_modelscope(tmp_path, monkeypatch, switch):
    (tmp_path / "modelscope.py").write_text(
        "def snapshot_download(model_id, revision=None, cache_dir=None, allow_patterns=None, ignore_patterns=None):\n"
        "    return f'{cache_dir}/{model_id}/{revision}'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LMDEPLOY_USE_MODELSCOPE", switch)
    assert str(fetch("lab/tiny", "v2", "/cache")) == "/cache/lab/tiny/v2"
    monkeypatch.setenv("LMDEPLOY_USE_MODELSCOPE", "maybe")
    with pytest.raises(ConfigError, match="true or false"):
        fetch("lab/tiny", None, None)


def test_a_cache_without_the_unread_vocabulary_needs_no_network(hub, tmp_path, monkeypatch):
    monkeypatch.setitem(FILES, "merges.txt", b"a b")
    script = f"from nbinfer.model.hub import fetch; print(fetch('lab/tiny', None, {str(tmp_path / 'cache')!r}))"
    folder = Path(subprocess.check_output([sys.executable, "-c", script], text=True).strip())
    (folder / "merges.txt").unlink()
    hub.asked.clear()
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(folder)
    assert hub.asked == []
