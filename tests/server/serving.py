"""What the server's tests share."""

import http.client
import json
from urllib.parse import urlsplit

import openai
import pytest

from nbinfer.client.engine_client import EngineClient

HI = [{"role": "user", "content": "Hi"}]
QUIET_CLIENT = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning", "ignore:Pydantic serializer")
LONG = {"extra_body": {"ignore_eos": True}}


def client_of(url, key="none"):
    # trust_env=False keeps a proxy of the machine's out of it.
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


def connect(url):
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)


def request(url, path, body=None, headers=None):
    """The status, the headers and the body, parsed if it is JSON."""
    connection = connect(url)
    try:
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        text = response.read().decode()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, response.headers, json.loads(text) if is_json else text
    finally:
        connection.close()


def metric(url, name, **labels):
    from prometheus_client.parser import text_string_to_metric_families

    samples = (
        sample for family in text_string_to_metric_families(request(url, "/metrics")[2]) for sample in family.samples
    )
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def steer(monkeypatch, pipe, processor):
    """Give the server's requests a logits processor, which no caller can."""

    def build_call(prompts, config, keywords, *rest):
        return EngineClient.build_call(
            pipe.client, prompts, config, keywords | {"logits_processors": [processor]}, *rest
        )

    monkeypatch.setattr(pipe.client, "build_call", build_call)


def scripted(tokens):
    """A logits processor under which a random model says these tokens."""

    def say(input_ids, logits):
        ids = input_ids.tolist()
        said = max(count for count in range(len(tokens)) if ids[len(ids) - count :] == tokens[:count])
        logits[tokens[said]] += 1000
        return logits

    return say
