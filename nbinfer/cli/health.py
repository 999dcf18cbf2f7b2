"""nbinfer check, nbinfer doctor, and nbinfer quarantine list and clear."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace
from contextlib import suppress

from nbinfer.cli.commands import Commands
from nbinfer.cli.output import say_result, table, warn
from nbinfer.config.engine import EngineConfig
from nbinfer.config.flags import read_flags
from nbinfer.protocol.quarantine import KERNELS
from nbinfer.state import quarantine
from nbinfer.tools import doctor
from nbinfer.wording import count


def declare(commands: Commands) -> None:
    commands.add_on_model("check", _check)
    group = commands.group("quarantine", "List or clear the kernels that are barred on this machine.")
    group.add("list", _list)
    kernels = [*KERNELS, "all"]
    clear, which = group.add("clear", _clear), f"{', '.join(kernels)} (the default)"
    clear.add_argument("kernel", metavar="KERNEL", nargs="?", choices=kernels, default="all", help=which)
    parser = commands.add("doctor", _doctor, "check_env")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    parser.add_argument("--kernels", default="auto", choices=["auto", "triton", "cpu"], help="which set to try")
    parser.add_argument(
        "--timeout", type=_seconds, default=120.0, metavar="SECONDS", help="for one trial (default 120)"
    )


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to 86400")


def _check(options: Namespace) -> int:
    """Say whether a model would run, and how, without loading it.

    The exit status is 0 only if it would.
    """
    from nbinfer.tools.check import check  # the tokenizer's libraries would slow every other command

    result = check(options.model, **read_flags(options, EngineConfig))
    say_result(options, result, str(result))
    return 0 if result.ok else 1


def _doctor(options: Namespace) -> int:
    """Show the environment, and try each kernel in a throwaway process.

    The exit status is 1 if any kernel fails.
    """
    result = doctor.examine(options.device, options.kernels, options.timeout)
    say_result(options, result, doctor.describe(result))
    return 0 if result.ok else 1


def _list(options: Namespace) -> None:
    """List the quarantined kernels, newest first."""
    records, problems = quarantine.load_all()
    for problem in problems:
        warn(problem)
    rows = [[record.kernel, record.report_id, record.platform, record.reason] for record in records]
    listed = table(["KERNEL", "REPORT", "PLATFORM", "REASON"], rows)
    say_result(options, records, listed if records else "No kernel is quarantined.")


def _clear(options: Namespace) -> None:
    """Let engines that start from now on use quarantined kernels again."""
    cleared = quarantine.clear(None if options.kernel == "all" else options.kernel)
    say_result(options, {"cleared": cleared}, f"Cleared {count(cleared, 'quarantine')}.")
