import math

import pandas as pd
import pytest

from nbinfer import ConfigError, NbinferWarning, PromptError
from nbinfer.client import classify
from nbinfer.text.tokenizer import Tokenizer
from tests.support import GPTQ

LABELS = ["yes", "yes and no", "<b>no</b>"]
pytestmark = pytest.mark.filterwarnings("ignore:.*coverage is under")


def test_each_label_is_scored_as_the_whole_reply(pipe):
    encode = Tokenizer(GPTQ).encode
    prompt = encode("<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n")
    scores = [sum(pipe.score(prompt + encode(f"{label}<|im_end|>"))[len(prompt) - 1 :]) for label in LABELS]
    result = pipe.classify("Well?", LABELS)
    found = [math.log(result.probabilities[label] * result.coverage) for label in LABELS]
    assert found == pytest.approx(scores, abs=1e-3)
    assert sum(result.probabilities.values()) == pytest.approx(1)
    assert result.label == LABELS[scores.index(max(scores))]
    assert "&lt;b&gt;no" in result._repr_html_()


def test_a_labels_leading_space_counts_and_a_tiny_coverage_is_announced(pipe):
    with pytest.warns(NbinferWarning, match="In 2 of 2 rows the labels' coverage is under 1%"):
        result, _ = pipe.classify(["Answer:", "Answer:"], ["yes", "no"], do_preprocess=False)
    apart = pipe.classify("Answer:", ["yes", " yes", "no", " no"], do_preprocess=False)
    assert result.coverage == pytest.approx(apart.coverage, abs=0)
    assert result.probabilities["no"] == pytest.approx(apart.probabilities["no"] + apart.probabilities[" no"])


def test_without_a_template_a_label_must_still_end(pipe):
    result = pipe.classify("Answer:", [" yes", " yes and no"], do_preprocess=False)
    unended = sum(pipe.score("Answer: yes")) - sum(pipe.score("Answer:"))
    assert math.log(result.probabilities[" yes"] * result.coverage) < unended - 1e-3


def test_a_column_keeps_its_order_and_index_and_bad_rows_fail_alone(pipe, monkeypatch):
    monkeypatch.setattr(classify, "_LABELS_AT_ONCE", 6)
    texts = pd.Series(["a", None, "b", "word " * 2000, "c", "d", "e"], index=list("tuvwxyz"))
    submit, peaks = pipe._connection.submit, []
    monkeypatch.setattr(pipe._connection, "submit", lambda call: (peaks.append(pipe.status().unfinished), submit(call)))
    with pytest.warns(NbinferWarning, match="2 of 7 rows failed.* row 1: .*missing value"):
        results = pipe.classify(texts, LABELS)
    assert len(peaks) == 4 and max(peaks) <= 12
    frame = results.to_pandas()
    assert list(frame.index) == list("tuvwxyz")
    assert list(frame.columns) == ["label", *(f"p_{label}" for label in LABELS), "coverage", "error"]
    assert list(frame.index[frame.label.isna()]) == list(frame.index[frame.error.notna()]) == ["u", "w"]
    assert [results[0], results[6]] == [pipe.classify("a", LABELS), pipe.classify("e", LABELS)]
    assert "<b>no" not in results._repr_html_() and "2 failed" in results._repr_html_()
    assert pipe.classify([], LABELS).to_pandas().empty


@pytest.mark.parametrize(
    ("prompt", "labels", "keywords", "error", "message"),
    [
        ("a", "yes", {}, ConfigError, "a list of strings"),
        ("a", ["yes", 1], {}, ConfigError, "a list of strings"),
        ("a", ["yes"], {}, ConfigError, "two labels or more"),
        ("a", ["yes", "no", "yes"], {}, ConfigError, "'yes' more than once"),
        ("a", LABELS, {"temperature": 1}, ConfigError, "takes no temperature"),
        ("a", LABELS, {"adapter_name": "x"}, ConfigError, "not loaded"),
        (" ", LABELS, {}, PromptError, "empty"),
        ([1] * 600, LABELS, {}, PromptError, "too long"),
    ],
)
def test_bad_arguments_raise(pipe, prompt, labels, keywords, error, message):
    with pytest.raises(error, match=message):
        pipe.classify(prompt, labels, **keywords)
