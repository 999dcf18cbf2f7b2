"""What each kind of quantization does to SmolLM2's perplexity."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

from nbinfer import Pipeline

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


def perplexity(pipe: Pipeline, texts: list[str]) -> float:
    scores = [score for text in texts for score in pipe.score(text)]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[_PROSE], help="each is scored as one text")
    texts = [path.read_text(encoding="utf-8") for path in parser.parse_args().files]
    exact = None
    for fields in _SETTINGS:
        with Pipeline(_MODEL, **fields) as pipe:
            found, status = perplexity(pipe, texts), pipe.status()
        exact = exact or found
        print(f"{fields!s:48} perplexity {found:7.3f} {found / exact - 1:+7.2%} {status.kv_bytes_per_token:6} B/token")


if __name__ == "__main__":
    main()
