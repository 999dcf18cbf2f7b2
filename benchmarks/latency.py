"""How long a user waits on SmolLM2: after a kill, a stop and a kernel restart, each beside a cold start."""

from __future__ import annotations

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

from jupyter_client.manager import start_new_kernel

from nbinfer import NbinferWarning, Pipeline

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STANDBY_TIME = 6.0  # seconds for a standby to import, between kills
_INTERRUPTED = {
    "loading": f"nbinfer.Pipeline({_MODEL!r}); time.sleep(99)",
    "prefill": "pipe('word ' * 4000)",
    "streaming": "for chunk in pipe.stream_infer('Hi', ignore_eos=True): pass",
    "500 rows": "pipe([f'Count to {n}.' for n in range(500)])",
}


def in_new_process(code: str) -> float:
    timed = f"import time\nstart = time.perf_counter()\n{code}\nprint(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-W", "ignore", "-c", timed]))


def first_token(**fields: Any) -> float:
    """From before `import nbinfer`, as a notebook meets it."""
    opening = f"nbinfer.Pipeline({_MODEL!r}, **{fields!r})"
    return in_new_process(f"import nbinfer\npipe = {opening}\npipe('Hi', max_new_tokens=1)")


def kill_to_next_token(pipe: Pipeline) -> float:
    time.sleep(_STANDBY_TIME)
    job = pipe.submit("Hi", ignore_eos=True)
    _wait(lambda: job.responses[0].generate_token_len > 10)
    status, start = pipe.status(), time.perf_counter()
    assert status.engine_pid
    os.kill(status.engine_pid, signal.SIGKILL)
    _wait(lambda: pipe.status().restarts > status.restarts)
    tokens = pipe.status().tokens_generated
    _wait(lambda: pipe.status().tokens_generated > tokens)
    seconds = time.perf_counter() - start
    job.cancel()
    return seconds


def interrupts() -> dict[str, list[float]]:
    manager, client = start_new_kernel()
    dice, seconds = random.Random(0), dict[str, list[float]]()
    try:
        client.execute_interactive(f"import nbinfer, time; pipe = nbinfer.pipeline({_MODEL!r})", output_hook=id)
        for name, code in list(_INTERRUPTED.items()) * 5:
            client.execute(code)
            time.sleep(dice.uniform(0.2, 2))
            start = time.perf_counter()
            manager.interrupt_kernel()
            reply = client.get_shell_msg(timeout=60)
            seconds.setdefault(name, []).append(time.perf_counter() - start)
            assert reply["content"]["ename"] == "KeyboardInterrupt", json.dumps(reply["content"])
            time.sleep(0.3)  # a kernel drops requests that arrive just after an error
            check = "assert 'Paris' in pipe('What is the capital of France?', max_new_tokens=12).text"
            assert client.execute_interactive(check, output_hook=id)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return seconds


def _wait(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.002)


def _compare(name: str, seconds: list[float], base_name: str, base: list[float]) -> None:
    ours, theirs = statistics.median(seconds), statistics.median(base)
    spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
    print(f"{name}: {ours:.3f} s ({spread}), {ours / theirs:.3f} of {base_name} ({theirs:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    warnings.simplefilter("ignore", NbinferWarning)
    with tempfile.TemporaryDirectory() as home:
        os.environ["NBINFER_HOME"] = home
        first_token()  # downloads the model, and warms the disk's cache
        torch_import = [in_new_process("import torch") for _ in rounds]
        for code in ("import nbinfer", "from nbinfer import Pipeline"):
            _compare(code, [in_new_process(code) for _ in rounds], "import torch", torch_import)
        for quantization in (None, "int4"):
            cold = [first_token(quantization=quantization) for _ in rounds]
            with Pipeline(_MODEL, name="latency", quantization=quantization) as pipe:
                kills = [kill_to_next_token(pipe) for _ in rounds]
                time.sleep(_STANDBY_TIME)
                attached = [first_token(name="latency", quantization=quantization) for _ in rounds]
            _compare(f"SIGKILL to next token, quantization={quantization}", kills, "a cold start", cold)
            _compare(f"attaching by name to first token, quantization={quantization}", attached, "a cold start", cold)
        for name, seconds in interrupts().items():
            print(f"stop while {name}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
