"""Checks, times and profiles nbinfer on an NVIDIA GPU, beside its peers, and marks each target met or missed."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu.parts import Options, plan, run
from benchmarks.gpu.results import Row, summary


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help='run the parts whose names hold all these words, such as "matmul 8b"')
    parser.add_argument("--rounds", type=int, default=5, help="of each timing (default: 5)")
    parser.add_argument("--sweep", action="store_true", help="look for better kernel configurations instead")
    parser.add_argument("--tiny", action="store_true", help="try the benchmark on tiny shapes; needs no GPU")
    parser.add_argument("--folder", type=Path, help="keep the checkpoints (6 GB) here for the next run")
    parser.add_argument("--json", type=Path, help="also write the results to this file, as they come")
    arguments = parser.parse_args()
    every = plan(arguments.tiny, arguments.sweep)
    parts = [part for part in every if all(word in part.name for word in " ".join(arguments.only).split())]
    if not parts:
        parser.error(f"no part has such a name. The parts are: {', '.join(part.name for part in every)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in run(parts, Options(arguments.tiny, arguments.rounds, arguments.folder or Path(scratch))):
            rows.append(row)
            print(row, end="\n\n", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps({"format": 1, "rows": [asdict(row) for row in rows]}, indent=1))
    print(summary(rows))
    return any(row.failure for row in rows)


if __name__ == "__main__":
    sys.exit(int(main()))
