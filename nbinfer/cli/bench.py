"""nbinfer bench."""

from __future__ import annotations

from argparse import Namespace

from nbinfer.cli.commands import Commands
from nbinfer.cli.output import say, say_json, table
from nbinfer.config.engine import EngineConfig
from nbinfer.config.flags import read_flags
from nbinfer.errors import ConfigError
from nbinfer.tools.bench import STREAMS, bench

_COUNTS = {
    "prompt_tokens": (512, "for prefill, shared among the streams"),
    "new_tokens": (32, "for decoding, in each stream"),
    "rounds": (3, "how often each is timed"),
}


def declare(commands: Commands) -> None:
    parser = commands.add_on_model("bench", _bench)
    for name, (default, meaning) in _COUNTS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: {default})")


def _bench(options: Namespace) -> None:
    """Measure a model's load time, speed and memory on this machine.

    The load time includes a download, if one is needed.
    """
    counts = {name: getattr(options, name) for name in _COUNTS}
    for name, count in counts.items():
        if count < 1:
            raise ConfigError(f"--{name.replace('_', '-')} must be 1 or more, not {count}.")
    report = bench(options.model, read_flags(options, EngineConfig), **counts)
    if options.json:
        speeds = {"prefill": report.prefill, "decode": report.decode}
        named = {work: {count: each._asdict() for count, each in found.items()} for work, found in speeds.items()}
        say_json(report._asdict() | named)
        return
    say(f"{report.model} on {report.device}: {report.kernels}\nLoaded in {report.load_seconds:.1f} s.\n")
    heading = ["tokens/s: median (range)", *(f"{count} stream{'s' * (count > 1)}" for count in STREAMS)]
    prefill = [f"prefill, {report.prompt_tokens} tokens", *report.prefill.values()]
    say(table(heading, [prefill, ["decode", *report.decode.values()]]))
    on_gpu = f", and all programs {report.gpu_bytes / 1e6:,.0f} MB of GPU memory" if report.gpu_bytes else ""
    say(f"\nThe engine uses {report.memory_bytes / 1e6:,.0f} MB of main memory{on_gpu}.")
    say(f"The cache holds up to {report.cache_tokens:,} tokens, at {report.kv_bytes_per_token:,} bytes each.")
