import math

import numpy as np
import pytest

import nbinfer
from nbinfer import ConfigError, EngineConfig, Pipeline, PromptError
from nbinfer.client import eviction
from nbinfer.notebook.arguments import nbinfer_parser
from nbinfer.tools import compare as comparison
from tests.support import DATA, GPTQ

TEXT = "The river rose in the night, and by morning the lower field was gone. " * 4


@pytest.mark.slow
def test_settings_run_one_at_a_time_and_a_failure_keeps_to_its_row(pipe, monkeypatch):
    opened = []

    def open_alone(**fields):
        assert all(earlier.status().engine_pid is None for earlier in opened)
        opened.append(Pipeline(**fields))
        return opened[-1]

    monkeypatch.setattr(comparison, "Pipeline", open_alone)
    monkeypatch.setattr(eviction, "many_engines_notice", lambda connection: None)
    settings = [{"quant_polcy": "<4>"}, {}, {"quantization": "int4"}, EngineConfig(quant_policy=4)]
    result = nbinfer.compare(GPTQ, settings, TEXT, device="cpu", session_len=256)
    typo, first, refused, cache = result
    assert "Did you mean 'quant_policy'" in typo.error and "already quantized" in refused.error
    assert first.divergence == 0 < cache.divergence_error < cache.divergence < 0.5
    assert cache.perplexity == pytest.approx(math.exp(pipe.get_ppl(TEXT)[0]))
    assert cache.kv_bytes_per_token < first.kv_bytes_per_token
    assert min(cache.decode_speed, cache.prefill_speed, cache.memory_bytes) > 0
    for shown in (repr(result), result._repr_html_()):
        assert all(words in shown for words in ("quant_policy=4", "baseline", "already quantized", "decode speed"))
    assert "<4>" not in result._repr_html_()
    assert list(result.to_pandas().error.isna()) == [False, True, False, True]


@pytest.mark.slow
def test_each_adapter_is_applied(monkeypatch):
    monkeypatch.setattr(eviction, "many_engines_notice", lambda connection: None)
    adapters = {"qv": DATA / "qwen2-lora-r8-qv", "all": DATA / "qwen2-lora-r4-all"}
    fields = {"device": "cpu", "session_len": 256, "adapters": adapters}
    rows = nbinfer.compare(GPTQ, [{"adapter_name": None}, {}], TEXT, **fields)
    assert [row.setting["adapter_name"] for row in rows] == [None, "qv", "all"]
    with Pipeline(GPTQ, **fields) as pipe:
        expected = pipe.get_ppl([TEXT] * 3, [None, "qv", "all"])
    assert [math.log(row.perplexity) for row in rows] == pytest.approx(expected)
    assert rows[0].divergence == 0 and min(rows[1].divergence, rows[2].divergence) > 0.1


@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_the_estimate_agrees_with_the_exact_divergence(noise):
    random = np.random.default_rng(0)
    logits = random.normal(size=200) * 2
    first, other = (each - np.logaddexp.reduce(each) for each in (logits, logits + random.normal(size=200) * noise))
    drawn = random.choice(200, size=4000, p=np.exp(first))
    estimate, error = comparison.estimate_divergence(list(first[drawn]), list(other[drawn]))
    exact = np.exp(first) @ (first - other)
    assert abs(estimate - exact) < 3 * error < exact / 5


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"settings": {"quant_policy": 4}}, ConfigError, "a list of dicts"),
        ({"settings": ["int4"]}, ConfigError, "a list of dicts"),
        ({"settings": [{"name": "mine"}]}, ConfigError, "takes no `name`"),
        ({"devise": "cpu"}, ConfigError, "Did you mean 'device'"),
        ({"texts": ["fine", None]}, PromptError, "Text 1 is None"),
        ({"texts": []}, PromptError, "texts is empty"),
    ],
)
def test_bad_arguments_are_refused_before_any_load(arguments, error, message):
    with pytest.raises(error, match=message):
        nbinfer.compare(GPTQ, **arguments)


def test_the_magic_reads_settings_as_flags():
    line = "compare m default quantization=int4,quant-policy=4 model=a,b --device cpu"
    settings = nbinfer_parser().read(line, {}).settings
    assert settings == [{}, {"quantization": "int4", "quant_policy": 4}, {"model": "a,b"}]
    with pytest.raises(Exception, match="Did you mean quant-policy"):
        nbinfer_parser().read("compare m quant-polcy=4", {})
