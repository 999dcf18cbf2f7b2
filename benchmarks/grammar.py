"""What a JSON schema costs: the same prompts and answer lengths with and without it, in one engine."""

from __future__ import annotations

import argparse
import time
from typing import Any

from nbinfer import GenerationConfig, Pipeline
from nbinfer.bench import Figure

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


def speed_ratio(pipe: Pipeline, streams: int, rounds: int, fields: dict[str, Any]) -> Figure:
    """Tokens a second with the schema, over those without."""
    prompts = [f"Describe a {_JOBS[row % len(_JOBS)]} in JSON." for row in range(streams)]
    schema = {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}
    bound = [GenerationConfig(response_format=schema, random_seed=row, max_new_tokens=160) for row in range(streams)]
    lengths = [answer.generate_token_len for answer in pipe(prompts, bound, use_tqdm=False, **fields)]
    free = [GenerationConfig(ignore_eos=True, random_seed=row, max_new_tokens=n) for row, n in enumerate(lengths)]

    def seconds(configs: list[GenerationConfig]) -> float:
        start = time.perf_counter()
        pipe(prompts, configs, use_tqdm=False, **fields)
        return time.perf_counter() - start

    return Figure.of([seconds(free) / seconds(bound) for _ in range(rounds)])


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
