"""What is measured, and the target for each."""

from __future__ import annotations

import difflib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.cpu.in_torch import BareEngine
from benchmarks.cpu.llama import Variant
from benchmarks.cpu.results import LLAMA, OURS, TRANSFORMERS, Result, Target
from benchmarks.cpu.stage import ENGINE, Stage, Trial
from nbinfer.tools.bench import decode_speed, prefill_speed, random_prompts, speed_after

_DTYPES = ("float32", "bfloat16", "float16")
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROSE = Path(__file__).parents[2] / "tests" / "data" / "prose.txt"
_SPEED = "tokens/s"
_SHORT_ROUNDS = 5  # times as many: a difference of a few percent shows only in many short pairs


class Plan(NamedTuple):
    """How many times as fast as llama.cpp a shape should be."""

    decode: float
    prefill: float
    is_full: bool = False  # with transformers, and by default with every row


PLANS = {
    "qwen2.5-0.5b": Plan(1.5, 1.25, is_full=True),
    "qwen3.5-0.8b": Plan(1, 1),
    "gemma-3-1b": Plan(1, 1),
    "tiny": Plan(1.5, 1.25, is_full=True),
}


def _plan_of(stage: Stage) -> Plan:
    return Plan(1, 1) if stage.file_type else PLANS[stage.shape]


def usual_rows(stage: Stage) -> list[str]:
    rows = [row for row in ROWS if row != "memory"] if _plan_of(stage).is_full else ["decode", "streams", "prefill"]
    return rows + ["memory"] * bool(stage.file_type)


def _decode(stage: Stage, streams: int, tokens: int) -> Result:
    plan, caches = _plan_of(stage), (False, True) if streams > 1 else (False,)
    variants = [Variant(flash, unified_cache=unified) for flash in (False, True) for unified in caches]
    trials: dict[str, Trial] = {
        OURS: partial(decode_speed, stage.pipe, streams, tokens),
        **_llama_trials(stage, variants, "decode", (streams, tokens), pilot=(streams, 2)),
        **_transformers_trials(stage, "decode", (streams, tokens // 2), pilot=(streams, 1, 1)),
        "bandwidth": stage.memory.trial("bandwidth"),
    }
    decode_speed(stage.pipe, streams, 2)
    values = stage.measure(trials, stage.rounds)
    bandwidth = max(values.pop("bandwidth"))
    title = "Decode, one stream" if streams == 1 else f"Decode, {streams} streams"
    result = _beside_peers(title, values, [Target(LLAMA, plan.decode)])
    if streams == 1:
        stage.facts["memory bandwidth"] = f"{bandwidth / 1e9:.1f} GB/s"
    for name, speeds in result.values.items():
        setting = result.notes.get(name)
        files = stage.model if name == OURS else stage.gguf if name == LLAMA else stage.floats
        share = statistics.median(speeds) / streams * _size(files) * (1 + (setting == "float32")) / bandwidth
        result.notes[name] = ", ".join(filter(None, [f"{share:.0%} of bandwidth", setting]))
    return result


def _prefill(stage: Stage) -> Result:
    plan = _plan_of(stage)
    variants = [Variant(flash, micro_batch) for flash in (False, True) for micro_batch in (128, 512)]
    trials: dict[str, Trial] = {
        OURS: partial(prefill_speed, stage.pipe, 512),
        **_llama_trials(stage, variants, "prefill", (512,), pilot=(512,)),
        **_transformers_trials(stage, "prefill", (512,), pilot=(48,)),
    }
    values = stage.measure(trials, stage.rounds)
    if (status := Path(f"/proc/{stage.pipe.status().engine_pid}/status")).exists():
        peak = int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
        size = _size(stage.model)
        stage.facts["the engine's peak memory"] = f"{peak / 1e6:.0f} MB, for a checkpoint of {size / 1e6:.0f} MB"
    targets = [Target(LLAMA, plan.prefill), *[Target(TRANSFORMERS, 1)] * plan.is_full]
    return _beside_peers("Prefill, 512 tokens", values, targets)


def _memory(stage: Stage) -> Result:
    """An engine's base is what it takes with a model of almost no weights."""
    with stage.open(stage.gptq("tiny")) as base, stage.open() as whole:
        time.sleep(1.5)  # memory is sampled once a second
        beyond = whole.status().memory_bytes - base.status().memory_bytes
    values = {"nbinfer, beyond the engine's base": [beyond / 1e6], "the file": [_size(stage.model) / 1e6]}
    return Result("Memory", "MB", values, [Target("the file", 1.2, is_upper=True)])


def _long_context(stage: Stage) -> Result:
    """The prefix cache keeps the prompt, so each engine reads it once."""
    prompts = random_prompts(1, 4096, stage.config["vocab_size"])
    with (
        stage.open(quant_policy=4, enable_prefix_caching=True) as small,
        stage.open(enable_prefix_caching=True) as large,
    ):
        pipes = {"4-bit cache": small, "16-bit cache": large}
        for pipe in pipes.values():
            pipe(prompts, max_new_tokens=2)
        values = stage.measure(
            {name: partial(speed_after, pipe, prompts, 24) for name, pipe in pipes.items()}, 2 * stage.rounds
        )
    return Result("Decode at 4,096 tokens of context", _SPEED, values, [Target("16-bit cache", 1)])


def _sampling(stage: Stage) -> Result:
    """Sampling takes under 5% of a step if the speed is over 0.95 of the greedy one."""
    greedy = partial(decode_speed, stage.pipe, 1, 16)
    trials: dict[str, Trial] = {
        "top-k 50, top-p 0.9": partial(greedy, do_sample=True, top_k=50, top_p=0.9),
        "greedy": greedy,
    }
    return Result("Sampling", _SPEED, stage.measure(trials, _SHORT_ROUNDS * stage.rounds), [Target("greedy", 0.95)])


def _overhead(stage: Stage) -> Result:
    bare = stage.start(BareEngine, stage.gptq(stage.shape), ENGINE, stage.config["vocab_size"])
    bare.call("decode", 2)
    trials: dict[str, Trial] = {
        "Pipeline": partial(decode_speed, stage.pipe, 1, 16),
        "engine alone": bare.trial("decode", 16),
    }
    values = stage.measure(trials, _SHORT_ROUNDS * stage.rounds)
    return Result("Client, supervisor and journal", _SPEED, values, [Target("engine alone", 0.98)])


def _cold_start(stage: Stage) -> Result:
    ours = f"""
import nbinfer
pipe = nbinfer.Pipeline({str(stage.gptq(stage.shape))!r}, device="cpu")
pipe("Hi", max_new_tokens=1, do_preprocess=False)"""
    theirs = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
folder = {str(stage.floats)!r}
inputs = AutoTokenizer.from_pretrained(folder)("Hi", return_tensors="pt")
AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=1)"""
    trials: dict[str, Trial] = {
        OURS: partial(_in_new_process, ours, "pipe.close()"),
        TRANSFORMERS: partial(_in_new_process, theirs),
    }
    values = stage.measure(trials, stage.rounds)
    return Result("Cold start to first token", "s", values, [Target(TRANSFORMERS, 0.6, is_upper=True)])


def _many_rows(stage: Stage) -> Result:
    """On the tiny shape, where the bookkeeping is most of the time."""

    def seconds(rows: int) -> float:
        prompts, start = [str(number) for number in range(100_000, 100_000 + rows)], time.perf_counter()
        pipe(prompts, max_new_tokens=1, do_preprocess=False, use_tqdm=False)
        return time.perf_counter() - start

    with stage.open(stage.gptq("tiny")) as pipe:
        seconds(500)
        values = stage.measure({f"{rows:,}": partial(seconds, rows) for rows in (50_000, 5_000)}, min(stage.rounds, 2))
    return Result("One-token rows", "s", values, [Target("5,000", 11, is_upper=True)])


def _speculation(stage: Stage) -> Result:
    text = " ".join(_PROSE.read_text(encoding="utf-8").split()[:100])
    prompt, tokens = f"Repeat this text word for word:\n\n{text}", 96
    fields = {"quantization": "int4", "enable_prefix_caching": True}
    with stage.open(_SMOLLM2, speculative_tokens=8, **fields) as guessing, stage.open(_SMOLLM2, **fields) as plain:
        pipes = {"speculative_tokens=8": guessing, "without": plain}
        first, second = (pipe(prompt, max_new_tokens=tokens + 1, ignore_eos=True) for pipe in pipes.values())
        if first.token_ids != second.token_ids:
            sys.exit("Speculation changed the answer.")
        values = stage.measure(
            {name: partial(speed_after, pipe, [prompt], tokens) for name, pipe in pipes.items()}, stage.rounds
        )
    words = first.text.split()
    copied = sum(run.size for run in difflib.SequenceMatcher(None, text.split(), words).get_matching_blocks())
    notes = {"speculative_tokens=8": f"the same tokens, {copied / len(words):.0%} of the words copied"}
    return Result("Speculation, SmolLM2 in int4", _SPEED, values, [Target("without", 1.5)], notes)


ROWS: dict[str, Callable[[Stage], Result]] = {
    "decode": partial(_decode, streams=1, tokens=32),
    "streams": partial(_decode, streams=16, tokens=8),
    "prefill": _prefill,
    "memory": _memory,
    "long-context": _long_context,
    "sampling": _sampling,
    "overhead": _overhead,
    "cold-start": _cold_start,
    "many-rows": _many_rows,
    "speculation": _speculation,
}


def _llama_trials(
    stage: Stage, variants: list[Variant], method: str, arguments: tuple[int, ...], pilot: tuple[int, ...]
) -> dict[str, Trial]:
    """The two settings that do best in a pilot run, which also warms them up."""
    if not (peer := stage.llama):
        return {}
    speeds = stage.measure({str(each): peer.trial(method, each, *pilot) for each in variants}, 1)
    best = sorted(variants, key=lambda each: speeds[str(each)])[-2:]
    return {f"{LLAMA}: {each}": peer.trial(method, each, *arguments) for each in best}


def _transformers_trials(
    stage: Stage, method: str, arguments: tuple[int, ...], pilot: tuple[int, ...]
) -> dict[str, Trial]:
    """The float type that does best in a pilot run."""
    if not _plan_of(stage).is_full:
        return {}
    peer = stage.transformers
    for dtype in _DTYPES:
        peer.call("prefill", dtype, 1)  # loads it
    speeds = stage.measure({dtype: peer.trial(method, dtype, *pilot) for dtype in _DTYPES}, 1)
    best = max(speeds, key=speeds.__getitem__)
    return {f"{TRANSFORMERS}: {best}": peer.trial(method, best, *arguments)}


def _beside_peers(title: str, values: dict[str, list[float]], targets: list[Target]) -> Result:
    """Keeps the best of each peer's settings."""
    kept, notes = {OURS: values[OURS]}, {}
    for peer in (LLAMA, TRANSFORMERS):
        if names := [name for name in values if name.startswith(peer)]:
            best = max(names, key=lambda name: statistics.median(values[name]))
            kept[peer], notes[peer] = values[best], best.partition(": ")[2]
    return Result(title, _SPEED, kept, targets, notes)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path.glob("*.safetensors") if path.is_dir() else [path]))


def _in_new_process(code: str, afterwards: str = "") -> float:
    timed = f"import time\nstart = time.perf_counter(){code}\nprint(time.perf_counter() - start)\n{afterwards}"
    ran = subprocess.run([sys.executable, "-c", timed], capture_output=True, text=True, start_new_session=True)
    if ran.returncode:
        sys.exit(ran.stderr)
    return float(ran.stdout)
