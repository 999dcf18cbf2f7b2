"""What a JSON schema costs: the same prompts and answer lengths with and without it, in one engine."""

from __future__ import annotations

import argparse
import time
from typing import Any

import psutil

from nbinfer import GenerationConfig, Pipeline
from nbinfer.tools.bench import Figure

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_JOBS = ("baker", "pilot", "nurse", "poet", "farmer", "judge", "sailor", "chemist")


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


_SCHEMA = _record(
    name={"type": "string"},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    mood={"enum": ["calm", "busy", "tired"]},
    home=_record(city={"type": "string", "maxLength": 30}, zip={"type": "string", "pattern": "^[0-9]{5}$"}),
    hobbies={"type": "array", "items": {"type": "string", "maxLength": 40}, "maxItems": 3},
)


def speed_ratio(pipe: Pipeline, streams: int, rounds: int, fields: dict[str, Any]) -> str:
    """Tokens a second with the schema, over those without. A busy machine disturbs processor time less."""
    prompts = [f"Describe a {_JOBS[row % len(_JOBS)]} in JSON." for row in range(streams)]
    schema = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
    bound = [GenerationConfig(response_format=schema, random_seed=row, max_new_tokens=160) for row in range(streams)]
    lengths = [answer.generate_token_len for answer in pipe(prompts, bound, use_tqdm=False, **fields)]
    free = [GenerationConfig(ignore_eos=True, random_seed=row, max_new_tokens=n) for row, n in enumerate(lengths)]

    processes = [psutil.Process(pid) for pid in (None, pipe.status().supervisor_pid, pipe.status().engine_pid)]

    def clocks() -> tuple[float, float]:
        return time.perf_counter(), sum(sum(process.cpu_times()[:2]) for process in processes)

    def seconds(configs: list[GenerationConfig]) -> list[float]:
        starts = clocks()
        pipe(prompts, configs, use_tqdm=False, **fields)
        return [end - start for start, end in zip(starts, clocks(), strict=True)]

    times = [(seconds(free), seconds(bound)) for _ in range(rounds)]
    wall, processor = (Figure.of([without[clock] / under[clock] for without, under in times]) for clock in (0, 1))
    return f"by the clock {wall}, by processor time {processor}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    # With the prompts cached, nearly all the time is decoding, which is where a grammar costs.
    with Pipeline(_MODEL, quantization=options.quantization, enable_prefix_caching=True) as pipe:
        print(pipe.status().kernels)
        for streams in options.streams:
            for name, fields in {"greedy": {}, "sampled": {"do_sample": True}}.items():
                print(
                    f"{streams:2} streams, {name:7}  {speed_ratio(pipe, streams, options.rounds, fields)}", flush=True
                )


if __name__ == "__main__":
    main()
