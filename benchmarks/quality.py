"""What each kind of quantization does to a model's perplexity."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.cpu.llama import LlamaCpp
from nbinfer import Pipeline, check
from nbinfer.model.source.hub import fetch, locate
from nbinfer.text.tokenizer import Tokenizer

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROSE = Path(__file__).parents[1] / "tests" / "data" / "prose.txt"
_SETTINGS: list[dict[str, Any]] = [
    {"dtype": "float32"},
    {},
    {"quant_policy": 8},
    {"quant_policy": 4},
    {"quantization": "int8"},
    {"quantization": "int4", "dtype": "float32"},
    {"quantization": "int4"},
]


def perplexity(score: Callable[[list[int]], list[float]], texts: list[list[int]]) -> float:
    scores = [each for text in texts for each in score(text)]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[_PROSE], help="each is scored as one text")
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--gguf", type=Path, action="append", default=[], help="of that model; llama.cpp runs it too")
    arguments = parser.parse_args()
    tokenizer = Tokenizer(fetch(locate(arguments.model), None, None))
    texts = [tokenizer.encode_prompt(path.read_text(encoding="utf-8")) for path in arguments.files]
    exact = None
    for model, fields in [(arguments.model, each) for each in _SETTINGS] + [(file, {}) for file in arguments.gguf]:
        with Pipeline(model, **fields) as pipe:
            found, status = perplexity(pipe.score, texts), pipe.status()
        exact, size = exact or found, check(model, **fields).ranks[0].weight_bytes
        name = model.name if model in arguments.gguf else str(fields)
        print(
            f"{name:48} perplexity {found:7.3f} {found / exact - 1:+7.2%} "
            f"{size / 1e6:6.0f} MB of weights {status.kv_bytes_per_token:6} B/token"
        )
        if model in arguments.gguf:
            found, size = perplexity(LlamaCpp(model).scores, texts), model.stat().st_size
            print(
                f"{'  in llama.cpp':48} perplexity {found:7.3f} {found / exact - 1:+7.2%} {size / 1e6:6.0f} MB of file"
            )


if __name__ == "__main__":
    main()
