import json
import subprocess
import sys

import pytest

from benchmarks.cpu.llama import missing_features
from benchmarks.cpu.results import Result, Target
from nbinfer.cli import main
from tests.support import GPTQ, ROOT


@pytest.mark.slow
def test_the_command_fits_its_work_to_a_short_context(capsys):
    assert main(["bench", str(GPTQ), "--device", "cpu", "--session-len", "40", "--rounds", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["prompt_tokens"] == 39 and report["load_seconds"] > 0 and report["memory_bytes"] > 0
    for work in ("prefill", "decode"):
        assert list(report[work]) == ["1", "16"]
        assert all(0 < each["low"] <= each["median"] <= each["high"] for each in report[work].values())
    assert main(["bench", str(GPTQ), "--rounds", "0"]) == 2
    assert "--rounds" in capsys.readouterr().err


def test_a_verdict_compares_round_by_round():
    result = Result("", "", {"ours": [3, 6, 30], "theirs": [2, 5, 20]}, [])
    targets = [Target("theirs", 1.5), Target("theirs", 1.6), Target("theirs", 1.4, is_upper=True), Target("absent", 1)]
    assert [result.verdict(target) for target in targets] == ["met", "missed", "missed", "unmeasured"]


def test_a_generic_build_of_the_peer_is_noticed():
    assert missing_features("CPU : SSE3 = 1 | FMA = 1 | AVX2 = 0 |", "flags : fma avx2 avx512f") == ["AVX2", "AVX512"]


@pytest.mark.slow
def test_the_cpu_benchmark_runs(tmp_path):
    options = ["--shape", "tiny", "--rounds", "1", "--cache", tmp_path, "--json", tmp_path / "found.json"]
    subprocess.run([sys.executable, "-m", "benchmarks.cpu", "overhead", *options], cwd=ROOT, check=True)
    row = json.loads((tmp_path / "found.json").read_text())["rows"]["overhead"]
    assert all(len(speeds) == 5 and min(speeds) > 0 for speeds in row["values"].values())
    assert row["targets"][0]["verdict"] in ("met", "missed")
