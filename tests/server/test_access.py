"""Who may call a server, with how much, and what it reads for them. Every address here is a test's own."""

import base64
import http.server
import os
import socket
import threading
from urllib.parse import urlsplit

import openai
import pytest
from PIL import Image

from nbinfer import ConfigError, Pipeline
from nbinfer.server.bodies import JsonDecoder
from nbinfer.server.config import ServerConfig
from nbinfer.server.conversation import MessageReader
from nbinfer.server.errors import ApiError
from nbinfer.server.media import ImageLoader
from tests.server.serving import LONG, QUIET_CLIENT, client_of, connect, request
from tests.vision_models import file_of, picture, tiny_qwen

PAGE = "http://localhost:3000"


@QUIET_CLIENT
def test_a_caller_cannot_learn_from_the_cache_how_others_prompts_begin(pipe):
    url, prompt = pipe.serve(port=0, model_name="m", api_keys=["first", "second"]), [77, 78] * 40

    def cached(key):
        usage = client_of(url, key).completions.create(model="m", prompt=prompt, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert pipe(prompt, max_new_tokens=1).cached_tokens == 0
    assert [cached(key) for key in ("first", "second", "first")] == [0, 0, 64]


def test_keys(pipe):
    url = pipe.serve(port=0, api_keys=["first", "second"])
    assert client_of(url, "second").models.list().data
    for key in ("third", "firs", "firstt"):
        with pytest.raises(openai.AuthenticationError):
            client_of(url, key).models.list()
    for path, body in (("/metrics", None), ("/v1/completions", {"prompt": "Hi"}), ("/health/../v1/models", None)):
        for header in (
            {},
            {"Authorization": "Bearer"},
            {"Authorization": "Basic first"},
            {"Authorization": "Bearer é"},
        ):
            assert request(url, path, body, header)[0] == 401
    assert request(url, "/health")[0] == 200
    assert request(url, "/v1/models", headers={"Authorization": "bearer first", "Host": "tunnel.test"})[0] == 200
    for keys in ([], "", ["a b"]):
        with pytest.raises(ConfigError, match="api_keys"):
            pipe.serve(api_keys=keys)


def test_without_a_key_web_pages_are_kept_out(pipe):
    def status(**headers):
        return request(url, "/v1/models", headers=headers)[0]

    url = pipe.serve(port=0)
    assert urlsplit(url).hostname == "127.0.0.1"
    assert [status(Host=host) for host in ("localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:80")] == [200] * 4
    assert [status(Host=host) for host in ("page.test", "localhost.page.test", "127.0.0.1.page.test", "")] == [403] * 4
    assert status(Origin=PAGE) == status(Origin="null") == 403

    url = pipe.serve(port=0, allow_origins=[PAGE])
    assert request(url, "/v1/models", headers={"Origin": PAGE})[1]["Access-Control-Allow-Origin"] == PAGE
    assert status(Origin="http://page.test") == 403
    connection = connect(url)
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    connection.request("OPTIONS", "/v1/completions", headers={"Origin": PAGE} | asked)
    assert connection.getresponse().status == 200
    connection.close()


def test_a_body_has_a_limit_however_it_is_sent(pipe):
    url = pipe.serve(port=0, max_body_bytes=1000)
    body = b'{"prompt": "Hi", "max_tokens": 1}'.ljust(1000)
    assert request(url, "/v1/completions", body)[0] == request(url, "/v1/completions", iter([body]))[0] == 200
    for size, status in ((500, 200), (501, 413)):
        assert request(url, "/v1/completions", b'{"prompt": "Hi", "max_tokens": 1, "n": 2}'.ljust(size))[0] == status
    for large in (body + b" ", iter([body, b" "])):
        status, _, reply = request(url, "/v1/completions", large)
        assert status == 413 and "max_body_bytes" in reply["error"]["message"]
    assert request(url, "/v1/completions", b"", {"Content-Length": str(10**12)})[0] == 413


def test_serving_again_is_harmless_and_nothing_is_printed(pipe, capfd, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"port {port}"):
            pipe.serve(port=port)
    url = pipe.serve(port=port)
    assert pipe.serve(port=port) == pipe.serve(port=port, model_name="new") == url == f"http://127.0.0.1:{port}/v1"
    with socket.create_connection(("127.0.0.1", port)) as plain:
        plain.sendall(b"not HTTP\r\n\r\n")
        assert b" 400 " in plain.recv(100)
    assert request(url, "/v1/models")[2]["data"][0]["id"] == "new"
    assert capfd.readouterr() == ("", "") and not caplog.records
    with pytest.raises(ConfigError, match="api_keys"):
        pipe.serve(api_key="x")


def test_a_failed_start_leaves_the_old_server(pipe, tmp_path, monkeypatch):
    url = pipe.serve(port=0, model_name="old")
    (tmp_path / "bad.pem").write_text("no key")
    for name in ("SSL_KEYFILE", "SSL_CERTFILE"):
        monkeypatch.setenv(name, str(tmp_path / "bad.pem"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for fields in ({"port": taken.getsockname()[1]}, {"port": urlsplit(url).port, "ssl": True}):
            with pytest.raises(ConfigError):
                pipe.serve(**fields)
            assert request(url, "/v1/models")[2]["data"][0]["id"] == "old"


@pytest.mark.parametrize(("side", "fitting", "cause"), [(1, 64, "64 images"), (8900, 2, "pixels in all")])
def test_images_are_limited_in_number_and_pixels(side, fitting, cause):
    url = "data:image/png;base64," + base64.b64encode(file_of(Image.new("1", (side, side)))).decode()
    media = ImageLoader(ServerConfig(), None, 0)
    for _ in range(fitting):
        media.read(url, "url")
    with pytest.raises(ApiError, match=cause) as caught:
        media.read(url, "url")
    assert caught.value.status == 413


def read_messages(messages, media, **size):
    return MessageReader(media, JsonDecoder(100), size).read(messages)


def test_a_callers_image_keeps_its_size_and_counts_as_large_as_it_will_be():
    def parts(*options, **size):
        content = [
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", **each}} for each in options
        ]
        return read_messages([{"role": "user", "content": content}], ImageLoader(ServerConfig(), None, 0), **size)[0][
            "content"
        ]

    assert [part["max_pixels"] for part in parts({"detail": "low"}, {"max_pixels": 9}, {}, max_pixels=7)] == [
        512**2,
        9,
        7,
    ]
    with pytest.raises(ApiError, match="pixels in all"):
        parts({}, {}, {}, min_pixels=60_000_000)


def image_from(url, domains=None, **fields):
    config = ServerConfig(**fields)
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    (part,) = read_messages(messages, ImageLoader(config, domains, config.max_body_bytes))[0]["content"]
    assert part["type"] == "image"
    return part["image"]


@pytest.fixture
def site():
    """A loopback web server, and the paths that it was asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/away" else 200)
            self.send_header("Location", f"http://localhost:{self.server.server_port}/private")
            self.end_headers()
            self.wfile.write(b"pixels")

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_port, asked
        server.shutdown()


def test_only_urls_of_allowed_hosts_are_fetched(site, monkeypatch):
    port, asked = site
    monkeypatch.setenv("no_proxy", "*")
    allowed = {"domains": ["127.0.0.1"]}
    assert image_from("data:image/png;base64," + base64.b64encode(b"pixels").decode()) == b"pixels"
    assert image_from(f"http://127.0.0.1:{port}/a.png", **allowed) == b"pixels"
    for url, fields in (
        (f"http://127.0.0.1:{port}/private", {}),
        (f"HTTP://127.0.0.1:{port}/private", {}),
        (f" http://127.0.0.1:{port}/private", {}),
        (f"http://localhost:{port}/private", allowed),
        (f"http://127.0.0.1@localhost:{port}/private", allowed),
        (f"http://127.0.0.1:{port}/away", allowed),
        ("http://[", allowed),
    ):
        with pytest.raises(ApiError):
            image_from(url, **fields)
    assert asked == ["/a.png", "/away"]


def test_only_files_under_the_allowed_folder_are_read(tmp_path, monkeypatch):
    folder, outside = tmp_path / "open", tmp_path / "open-not.png"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    (inside := folder / "a b.png").write_bytes(b"pixels")
    outside.write_bytes(b"private")
    (folder / "link.png").symlink_to(outside)
    os.mkfifo(folder / "pipe.png")
    allowed = {"allowed_local_media_path": folder}
    assert image_from(inside.as_uri(), **allowed) == b"pixels"
    for url in (inside.as_uri(), str(inside), "open/a b.png", f"FILE://{inside}", f"file:{inside}", f"data:,{inside}"):
        with pytest.raises(ApiError):
            image_from(url)
    messages = set()
    for name in ("../open-not.png", "%2e%2e/open-not.png", "link.png", "pipe.png", "missing.png", "a%00", ""):
        with pytest.raises(ApiError) as caught:
            image_from(f"{folder.as_uri()}/{name}", **allowed)
        messages.add(str(caught.value))
    assert len(messages) == 1
    with pytest.raises(ApiError, match="max_body_bytes"):
        image_from(inside.as_uri(), max_body_bytes=5, **allowed)


@pytest.mark.slow
def test_a_model_sees_a_callers_images(tmp_path):
    tiny_qwen(tmp_path / "model")
    files = [tmp_path / f"{seed}.png" for seed in range(2)]
    for seed, path in enumerate(files):
        picture(56, 56, seed).save(path)
    urls = ["data:image/png;base64," + base64.b64encode(files[0].read_bytes()).decode(), files[1].as_uri()]
    with Pipeline(tmp_path / "model", device="cpu") as pipe:
        client = client_of(pipe.serve(port=0, model_name="eyes", allowed_local_media_path=tmp_path))

        def ask(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
            messages = [{"role": "user", "content": parts}]
            asked = {"model": "eyes", "messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True}
            return client.chat.completions.create(**asked, **LONG).choices[0].logprobs.content[0].logprob

        answers = pipe([("What?", path) for path in files], max_new_tokens=1, ignore_eos=True, logprobs=0)
        expected = [max(answer.logprobs[0].values()) for answer in answers]
        assert list(map(ask, urls)) == expected and expected[0] != expected[1]
        with pytest.raises(openai.BadRequestError, match="image"):
            ask("data:image/png;base64,AAAA")
