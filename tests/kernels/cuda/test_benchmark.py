"""The GPU benchmark on tiny shapes, so that it does not fail on its first real GPU."""

import json
import os
import signal

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.parts import Part, plan
from benchmarks.gpu.results import Row, Target, summary


def die(stage):
    yield Row("before the crash")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_every_part_runs_and_failures_lose_no_results(tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    dying, raising = Part("dying", f"{__name__}:die"), Part("raising", "benchmarks.gpu.matmul:rows", ("no shape",))
    parts = [dying, *plan(tiny=True, sweep=False), *plan(tiny=True, sweep=True), raising]
    monkeypatch.setattr(command, "plan", lambda tiny, sweep: parts)
    monkeypatch.setattr("sys.argv", ["gpu", "--tiny", "--rounds", "1", "--json", str(tmp_path / "rows.json")])
    assert command.main()

    _, before, died, *rows, raised = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert before["work"] == "before the crash"
    assert "status -9" in died["failure"] and "KeyError: 'no shape'" in raised["failure"]
    assert [row for row in rows if row["failure"] or not row["figures"]] == []
    timed = {name for row in rows for name in row["figures"]}
    assert timed >= {"nbinfer", "cuBLAS float16", "torch SDPA", "transformers", "shipped", "best"}
    assert "Targets: 0 met, 0 missed, 8 unmeasured. Failures: 2." in capsys.readouterr().out


def test_targets_are_marked():
    row = Row("matmul", targets=[Target("times cuBLAS", value, 3) for value in (3.0, 2.5, None)])
    assert summary([row]).splitlines() == [
        "matmul: met: 3.00 times cuBLAS, against 3",
        "matmul: MISSED: 2.50 times cuBLAS, against 3",
        "matmul: unmeasured: times cuBLAS, against 3",
        "Targets: 1 met, 1 missed, 1 unmeasured. Failures: 0.",
    ]
