"""One stream on the CPU, at Qwen2.5-0.5B's shape: nbinfer on GPTQ int4 beside transformers' `generate`."""

from __future__ import annotations

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.checkpoint import QWEN25_05B, write_checkpoint
from nbinfer import Pipeline
from nbinfer.crash.environment import processor_name
from nbinfer.system.limits import cpu_threads

_PROMPT = list(range(100, 116))
_PEER_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def decode_speed(generate: Callable[[int], object], tokens: int) -> float:
    """Tokens a second. A one-token run is subtracted, which takes out the prompt and the call's fixed costs."""
    seconds = []
    for count in (1, 1 + tokens):
        start = time.perf_counter()
        generate(count)
        seconds.append(time.perf_counter() - start)
    return tokens / (seconds[1] - seconds[0])


def peer(dtype: torch.dtype) -> Callable[[int], object]:
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**QWEN25_05B), dtype=dtype)
    prompt = torch.tensor([_PROMPT])
    generate = partial(model.eval().generate, prompt, attention_mask=torch.ones_like(prompt), do_sample=False)
    return lambda count: generate(max_new_tokens=count, min_new_tokens=count)


def peak_memory(pid: int | None) -> int:
    found: Any = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(cpu_threads())
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder))
        size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        with Pipeline(folder, device="cpu") as pipe:
            runners: dict[str, Callable[[int], object]] = {
                "nbinfer": lambda count: pipe(_PROMPT, max_new_tokens=count, ignore_eos=True)
            }
            runners |= {f"transformers {str(dtype).removeprefix('torch.')}": peer(dtype) for dtype in _PEER_TYPES}
            for generate in runners.values():
                generate(2)
            # Interleaved, so that a slow spell of the machine hits all of them.
            rounds = [
                {name: decode_speed(run, arguments.tokens) for name, run in runners.items()}
                for _ in range(arguments.rounds)
            ]
            pipe([[token] * 1024 for token in range(4)], max_new_tokens=2)  # the peak should include full steps
            status = pipe.status()
            peak = peak_memory(status.engine_pid)
    print(f"{processor_name()}; {status.kernels}; torch {torch.__version__}, transformers {transformers.__version__}")
    medians = {}
    for name in runners:
        speeds = [one[name] for one in rounds]
        medians[name] = statistics.median(speeds)
        print(f"{name:24}{medians[name]:6.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f})")
    ours, best = medians.pop("nbinfer"), max(medians, key=medians.__getitem__)
    print(f"nbinfer is {ours / medians[best]:.2f} times as fast as {best}, and reads {ours * size / 1e9:.1f} GB/s")
    print(f"the engine's peak memory is {peak / 1e6:.0f} MB, {(peak - size) / 1e6:.0f} MB above the checkpoint's size")


if __name__ == "__main__":
    main()
