"""Whole models, through the public `Pipeline`, on int4 checkpoints with random weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.checkpoint import SHAPES, write_checkpoint
from benchmarks.gpu.matmul import packed_bytes, shapes
from benchmarks.gpu.results import OURS, Row
from benchmarks.gpu.stage import DTYPE, Stage, left_out
from nbinfer import Pipeline, Response
from nbinfer.tools.bench import SHORT_PROMPT, Figure, interleaved, random_prompts, wait_until_idle

Generate = Callable[[list[list[int]], int], object]
"""Continues each prompt by exactly so many tokens."""

_MANY = 64  # streams
_WITH_TARGETS = ("llama-3-8b", "tiny")
_SHORT_SESSION, _LONG_SESSION = 256, 8192
_SETTLING, _SAMPLE_EVERY = 1.0, 0.25  # seconds; the driver averages the GPU's load over up to a second


def busy(stage: Stage, shape: str) -> Iterator[Row]:
    """Watches a long batch for a moment."""
    streams, pace = (2, 0.1) if stage.tiny else (_MANY, 1.0)
    prompts = random_prompts(streams, SHORT_PROMPT, SHAPES[shape]["vocab_size"])
    with _pipeline(stage, shape, max_batch_size=streams, session_len=_LONG_SESSION) as pipe:
        job = pipe.submit(prompts, max_new_tokens=_LONG_SESSION - SHORT_PROMPT, ignore_eos=True)
        while not (pipe.status().tokens_generated > streams or job.done()):
            time.sleep(0.01)
        time.sleep(_SETTLING * pace)
        speeds, loads = [], []
        for _ in range(2 * stage.rounds):
            start, before = time.perf_counter(), pipe.status().tokens_generated
            time.sleep(_SAMPLE_EVERY * pace)
            speeds.append((pipe.status().tokens_generated - before) / (time.perf_counter() - start))
            loads.append(torch.cuda.utilization(stage.device) / 100 if stage.on_gpu else 0.0)
        if job.done():
            _require_answers(job.result())
        row = Row(f"{shape} int4, {streams} streams", "tokens/s", {OURS: Figure.of(speeds)})
        row.notes.append(f"the driver finds the GPU busy {Figure.of(loads)} of the time")
        if shape in _WITH_TARGETS:
            stage.aim(row, "of the time busy", Figure.of(loads).median, 0.95)
        job.cancel()
        yield _checked(row, pipe)


def beside(stage: Stage, shape: str, peer: str) -> Iterator[Row]:
    """Both are on the GPU at once, so that their rounds can take turns."""
    config, tokens = SHAPES[shape], 4 if stage.tiny else 64
    counts, cache_share = ((1,), 0.03) if peer == "transformers" else ((1, _MANY), 0.2)
    fields = {"max_batch_size": counts[-1], "session_len": _SHORT_SESSION, "cache_max_entry_count": cache_share}
    with _pipeline(stage, shape, **fields) as pipe:
        engines = {OURS: _generator(pipe)}
        notes = []
        try:
            generate = _PEERS[peer](stage, shape)
            generate(random_prompts(1, SHORT_PROMPT, config["vocab_size"]), 2)
            engines[peer] = generate
        except Exception as error:  # most likely for want of memory
            notes.append(left_out(peer, error))
        for streams in counts:
            trials = {name: partial(_speed, run, config, streams, tokens) for name, run in engines.items()}
            interleaved(trials, 1)
            row = Row(f"{shape} int4, {streams} streams, beside {peer}", "tokens/s", notes=list(notes))
            row.figures = interleaved(trials, stage.rounds)
            share = stage.share_of_bandwidth(row, _bytes_read(config), seconds=streams / row.figures[OURS].median)
            if peer == "transformers" and shape in _WITH_TARGETS:
                stage.aim(row, "of the bandwidth", share, 0.6)
                stage.aim(row, "times transformers in float16", row.ratio(OURS, peer), 5)
            yield _checked(row, pipe)


def _speed(generate: Generate, config: dict[str, Any], streams: int, tokens: int) -> float:
    """Tokens a second. A one-token run is subtracted, which takes out the prompts and the call's fixed costs."""
    seconds = []
    for count in (1, 1 + tokens):
        prompts, start = random_prompts(streams, SHORT_PROMPT, config["vocab_size"]), time.perf_counter()
        generate(prompts, count)
        seconds.append(time.perf_counter() - start)
    return streams * tokens / (seconds[1] - seconds[0])


def _bytes_read(config: dict[str, Any]) -> int:
    """For each step: the layers and the head."""
    layer = sum(packed_bytes(*size) for size in shapes(config).values())
    return config["num_hidden_layers"] * layer + config["vocab_size"] * config["hidden_size"] * DTYPE.itemsize


def _checkpoint(stage: Stage, shape: str) -> Path:
    folder = stage.folder / shape
    if not (folder / "config.json").exists():
        write_checkpoint(folder, SHAPES[shape])
    return folder


def _pipeline(stage: Stage, shape: str, **fields: Any) -> Pipeline:
    """Starting it compares each kernel with the reference. Without a GPU it runs the C kernels, which are quicker."""
    pipe = Pipeline(_checkpoint(stage, shape), device=str(stage.device), **fields)
    if not stage.tiny:
        wait_until_idle([pipe.status().supervisor_pid])
    return pipe


def _require_answers(answers: list[Response]) -> None:
    for answer in answers:
        if answer.finish_reason != "length":
            raise RuntimeError(f"A timed request ended with {answer.finish_reason!r}: {answer.error}")


def _checked(row: Row, pipe: Pipeline) -> Row:
    kernels = pipe.status().kernels
    row.notes.append(kernels)
    if pipe.crashes or ";" in kernels or "torch" in kernels:
        row.failure = "\n".join(["The engine crashed or fell back.", *(crash.summary for crash in pipe.crashes)])
    return row


def _transformers(stage: Stage, shape: str) -> Generate:
    """In float16, since it needs further packages for GPTQ."""
    import transformers

    with stage.device:
        config = transformers.AutoConfig.for_model(**SHAPES[shape])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()

    def generate(prompts: list[list[int]], count: int) -> object:
        ids = torch.tensor(prompts, device=stage.device)
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **lengths).tolist()

    return generate


def _not_deterministic(stage: Stage, shape: str) -> Generate:
    fields = {"max_batch_size": _MANY, "session_len": _SHORT_SESSION, "cache_max_entry_count": 0.5}
    return _generator(_pipeline(stage, shape, deterministic=False, **fields))


def _generator(pipe: Pipeline) -> Generate:
    return lambda prompts, count: _require_answers(pipe(prompts, max_new_tokens=count, ignore_eos=True))


def _vllm(stage: Stage, shape: str) -> Generate:
    vllm: Any = __import__("vllm")
    free, total = torch.cuda.mem_get_info(stage.device)
    limits = {"max_model_len": _SHORT_SESSION, "max_num_seqs": _MANY, "gpu_memory_utilization": 0.9 * free / total}
    engine = vllm.LLM(str(_checkpoint(stage, shape)), dtype="float16", **limits)
    return lambda prompts, count: engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True),
        use_tqdm=False,
    )


def _lmdeploy(stage: Stage, shape: str) -> Generate:
    """It takes no token ids, so it gets them spelled out."""
    lmdeploy: Any = __import__("lmdeploy")
    config = lmdeploy.TurbomindEngineConfig(model_format="gptq", session_len=_SHORT_SESSION, max_batch_size=_MANY)
    pipe = lmdeploy.pipeline(str(_checkpoint(stage, shape)), backend_config=config)
    return lambda prompts, count: pipe(
        [str(prompt[0]) for prompt in prompts],
        gen_config=lmdeploy.GenerationConfig(max_new_tokens=count, ignore_eos=True),
        do_preprocess=False,
    )


_PEERS = {
    "transformers": _transformers,
    "deterministic=False": _not_deterministic,
    "vllm": _vllm,
    "lmdeploy": _lmdeploy,
}
