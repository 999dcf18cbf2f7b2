"""Tries nbinfer on this machine's GPU for under ten minutes, and leaves one JSON file whatever fails.

It runs from a bare checkout, with no network, and changes neither the checkout nor the Python environment. Without a
GPU it runs the same steps on the CPU. It imports only the standard library, since the rest may not be installed yet.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1
_ROOT = Path(__file__).resolve().parents[1]
_COPIED = ("nbinfer", "engine_proc", "kernels", "benchmarks", "tests", "setup.py", "pyproject.toml", "README.md")
_ALREADY_THERE = ("torch",)  # too large to bring along
_RESULTS = "NBINFER_REPORT_TESTS"  # names the file to which the pytest plugin below writes
_OUTPUT_KEPT = 4000  # characters
_SHORTEST_PART = 10  # seconds
_DESCRIBE = """
import json, torch
from importlib.metadata import distributions
wanted = ("torch", "triton", "transformers", "numpy")
facts = {each.name: each.version for each in list(distributions())[::-1] if each.name in wanted}
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
facts["cuda"] = torch.version.cuda
facts["gpus"] = [f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 20} MiB" for gpu in gpus]
print(json.dumps(facts))
"""


class Part(NamedTuple):
    name: str
    seconds: float  # at most
    arguments: list[str]  # of python


def plan(has_gpu: bool, workers: int) -> list[Part]:
    """The most telling first: one that runs out of time has lost only its later tests."""

    def tests(name: str, seconds: float, only: str, *ids: str) -> Part:
        options = ["-p", "benchmarks.gpu_report", "-m", "gpu" if has_gpu else "not gpu", "-k", only, "--tb=short", "-q"]
        return Part(name, seconds, ["-m", "pytest", *options, *[f"-n{workers}"] * (workers > 1), *ids])

    def benchmark(words: str, seconds: float) -> Part:
        options = ["--rounds", "3", "--folder", "checkpoints", "--json", "rows.json", *["--tiny"] * (not has_gpu)]
        return Part(f"benchmark: {words}", seconds, ["-m", "benchmarks.gpu", words, *options])

    linear, attention = "tests/kernels/cuda/test_linear.py", "tests/kernels/cuda/test_attention.py"
    kernels = [
        f"{linear}::test_every_way_of_multiplying",
        f"{attention}::test_prefill_and_decode",
        f"{linear}::test_split_sums_never_vary",
        f"{linear}::test_a_row_does_not_depend_on_its_batch",
        f"{attention}::test_a_row_depends_on_neither_batch_nor_chunks",
        "tests/kernels/test_plain.py",
        "tests/kernels/cuda/test_rowwise.py",
        f"{linear}::test_experts",
    ]
    matches = "tests/engine/loading/test_formats.py::test_real_checkpoints_match_their_references"
    build = Part("build", 120, ["setup.py", "--quiet", "build_ext", "--inplace"])
    first = tests("kernels", 100, "float16 and not bfloat16 and not sm_75", *kernels)
    if not has_gpu:
        faults = tests("faults", 120, "segfault or memory", "tests/supervisor/test_recovery.py")
        return [build, first, tests("model", 120, "qwen2-gptq", matches), faults, benchmark("streams", 120)]
    return [
        first,
        # Alone, since its cache takes the whole GPU.
        tests("model", 70, "qwen2-gptq", "tests/engine/backends/test_triton_engine.py"),
        tests("same tokens", 60, "qwen2-gptq or 0-cuda or (graphs and 0)", matches, "tests/engine/test_invariance.py"),
        tests("faults", 80, "", "tests/supervisor/test_recovery.py"),
        benchmark("matmul 8b", 50),
        benchmark("transformers 8b", 150),
        benchmark("streams 8b", 60),
        benchmark("attention 8b", 40),
        benchmark("determinism 8b", 90),
        tests(
            "all other GPU tests",
            600,
            "",
            "tests/kernels",
            "tests/engine/loading/test_formats.py",
            "tests/client/test_adapters.py",
        ),
    ]


def pytest_runtest_logreport(report: Any) -> None:
    """A line for each test as it ends, since pytest's own report files are lost when it is stopped."""
    if (report.when == "call" or not report.passed) and "PYTEST_XDIST_WORKER" not in os.environ:
        result = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        result |= {"error": report.longreprtext[-_OUTPUT_KEPT:]} if report.failed else {}
        with open(os.environ[_RESULTS], "a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)


class Session:
    def __init__(self, folder: Path, out: Path, seconds: float) -> None:
        self._folder, self._out, self._deadline = folder, out, time.monotonic() + seconds
        self.report: dict[str, Any] = {"format_version": FORMAT_VERSION, "finished": False, "parts": []}
        self.report["machine"] = {"system": platform.platform(), "python": platform.python_version()}
        paths = [folder / "site", folder, folder / "engine_proc", folder / "kernels", os.environ.get("PYTHONPATH")]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        self._environment = inherited | {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            "PYTHONDONTWRITEBYTECODE": "",  # dozens of processes import the same modules
            "NBINFER_HOME": str(folder / "home"),
            "HF_HUB_OFFLINE": "1",
            _RESULTS: str(folder / "tests.jsonl"),
        }

    def save(self) -> None:
        text = json.dumps(self.report, indent=1).replace(f"{self._folder}/", "").replace(f"{Path.home()}/", "~/")
        self._out.write_text(text + "\n", encoding="utf-8")

    def prepare(self, wheels: Path | None) -> bool:
        """Copy the checkout, and put the packages that are missing beside it. Returns whether there is a GPU."""
        for name in _COPIED:
            if (_ROOT / name).is_dir():
                shutil.copytree(_ROOT / name, self._folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
            else:
                shutil.copy(_ROOT / name, self._folder)
        pip = ["-m", "pip", "install", "--quiet", "--no-index", "--break-system-packages"]
        links = ["--find-links", str(wheels.resolve())] if wheels else []
        found = self.run(Part("find packages", 60, [*pip, *links, "--dry-run", "--report", "missing", *requirements()]))
        if found["outcome"] == "passed":
            missing = json.loads((self._folder / "missing").read_bytes())["install"]
            if files := [each["download_info"]["url"] for each in missing]:
                self.run(Part("install", 60, [*pip, "--no-deps", "--no-compile", "--target", "site", *files]))
        described = self.run(Part("describe", 90, ["-W", "ignore", "-c", _DESCRIBE]))
        if described["outcome"] == "passed":
            self.report["machine"] |= json.loads(described.pop("output").splitlines()[-1])
        return bool(self.report["machine"].get("gpus"))

    def run(self, part: Part) -> dict[str, Any]:
        start, result = time.monotonic(), dict[str, Any](name=part.name, outcome="no time left")
        self.report["parts"].append(result)
        if (seconds := min(part.seconds, self._deadline - start)) >= _SHORTEST_PART:
            result["outcome"] = "interrupted"
            self.save()
            try:
                result["outcome"] = self._outcome(part.arguments, seconds)
            finally:
                result |= {"seconds": round(time.monotonic() - start, 1), **self._collect()}
        counts, rows = Counter(test["outcome"] for test in result.get("tests", [])), result.get("rows", [])
        if result["outcome"] == "out of time" and (counts["failed"] or any(row["failure"] for row in rows)):
            result["outcome"] = "failed"
        print(f"{part.name}: {result['outcome']}", *(f"({n} {word})" for word, n in counts.items()), flush=True)
        self.save()
        return result

    def _outcome(self, arguments: list[str], seconds: float) -> str:
        with (self._folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # supervisors and engines end with their clients

    def _collect(self) -> dict[str, Any]:
        output, tests, rows = (self._folder / name for name in ("output", "tests.jsonl", "rows.json"))
        found: dict[str, Any] = {"output": output.read_text("utf-8", errors="replace")[-_OUTPUT_KEPT:]}
        with suppress(OSError, ValueError):
            found["tests"] = [json.loads(line) for line in tests.read_bytes().split(b"\n")[:-1]]
        with suppress(OSError, ValueError):
            found["rows"] = json.loads(rows.read_bytes())["rows"]
        tests.unlink(missing_ok=True)
        rows.unlink(missing_ok=True)
        return found


def requirements() -> list[str]:
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needed = [each for each in project["dependencies"] if not each.startswith(_ALREADY_THERE)]
    return [*needed, "pillow", "pytest", "pytest-xdist", "setuptools>=69"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="a folder of wheels for the packages that are not installed")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=570, help="for all parts together (default: %(default)s)")
    parser.add_argument("--requirements", action="store_true", help="only list the packages, for `pip download -r`")
    options = parser.parse_args()
    if options.requirements:
        print(*requirements(), sep="\n")
        return 0
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"--wheels: there is no folder {options.wheels}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        session = Session(Path(folder), options.out, options.seconds)
        try:
            session.save()
        except OSError as error:
            parser.error(f"--out cannot be written: {error}")
        try:
            has_gpu = session.prepare(options.wheels)
            for part in plan(has_gpu, workers=min(8, len(os.sched_getaffinity(0)) // 2)):
                session.run(part)
            session.report["finished"] = True
        except (OSError, ValueError, KeyboardInterrupt) as error:
            session.report["error"] = repr(error)
        session.save()
    where = ", ".join(session.report["machine"].get("gpus", [])) or "the CPU alone, since torch finds no GPU"
    print(f"The report is in {options.out}. It ran on {where}.")
    return int(not session.report["finished"] or any(part["outcome"] == "failed" for part in session.report["parts"]))


if __name__ == "__main__":
    sys.exit(main())
