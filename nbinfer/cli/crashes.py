"""nbinfer crash list, show, clean, export, replay and bisect."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator

from nbinfer.cli.commands import Commands
from nbinfer.cli.output import remark, say, say_json, say_result, table, warn
from nbinfer.crash.export import as_markdown
from nbinfer.crash.render import as_text, evidence
from nbinfer.crash_report import CrashReport
from nbinfer.errors import NbinferError
from nbinfer.state import crash_store
from nbinfer.system.folders import newest_first
from nbinfer.tools.bisect import bisect
from nbinfer.tools.replay import replay
from nbinfer.wording import count

_ID_HELP = "a report's id, a unique start of it, or its last six characters"
_SHOWN_AFTER_REPLAY = ("Python stack", "Native stack", "End of the log")


def declare(commands: Commands) -> None:
    crash = commands.group("crash", "List, explain, replay and shrink crashes.")
    crash.add("list", _list)
    runs = {"show": _show, "export": _export, "replay": _replay, "bisect": _bisect}
    parsers = {name: crash.add(name, run) for name, run in runs.items()}
    for parser in parsers.values():
        parser.add_argument("id", metavar="ID", nargs="?", help=f"{_ID_HELP} (default: the latest)")
    parsers["export"].add_argument("--prompts", action="store_true", help="add the prompts and their settings")
    tools = parsers["replay"].add_mutually_exclusive_group()
    for tool, gain in (("gdb", "a native backtrace"), ("compute-sanitizer", "the GPU kernel and line at fault")):
        tools.add_argument(f"--{tool}", dest="tool", action="store_const", const=tool, help=f"run under it, for {gain}")
    crash.add("clean", _clean).add_argument("id", metavar="ID", nargs="?", help=f"{_ID_HELP} (default: all)")


def _list(options: Namespace) -> None:
    """List the crash reports, newest first."""
    reports = list(_readable_reports())
    listed = table(["ID", "KIND", "SIGNAL", "SUMMARY"], [[r.id, r.kind, r.signal, r.summary] for r in reports])
    say_result(options, reports, listed if reports else f"No crash reports in {crash_store.folder()}.")


def _show(options: Namespace) -> None:
    """Show a crash report."""
    report = _report(options.id)
    say_result(options, report, as_text(report))


def _export(options: Namespace) -> None:
    """Print a report as Markdown for a bug tracker, without home paths or secrets."""
    report = _report(options.id)
    markdown = as_markdown(report, crash_store.load_replay(report.id).submits if options.prompts else None)
    say_result(options, {"id": report.id, "markdown": markdown}, markdown)


def _replay(options: Namespace) -> None:
    """Run a crash's requests again, in a fresh engine.

    Launches are synchronous and quarantines are ignored. The exit status is 0 whether or not it crashes again.
    """
    report = _report(options.id)
    stored = crash_store.load_replay(report.id)
    remark(f"Replaying {report.id}: {report.summary}")
    outcome = replay(report, stored, options.tool)
    if options.json:
        return say_json(outcome)
    for title, text in evidence(outcome.crash).items() if outcome.crash else ():
        if title in _SHOWN_AFTER_REPLAY:
            say(f"{title}\n{text}\n")
    for notice in outcome.notices:
        warn(notice)
    say(outcome.explanation)


def _bisect(options: Namespace) -> int:
    """Shrink a crash to the fewest requests and settings, and print a script that causes it.

    The exit status is 1 if the crash does not happen again.
    """
    report = _report(options.id)
    stored = crash_store.load_replay(report.id)
    remark(f"Shrinking {report.id}: {report.summary}")
    result = bisect(report, stored, remark)
    remark(result.explanation)
    if options.json:
        say_json(result)
    elif result.script:
        say(result.script, end="")
    return 0 if result.reproduced else 1


def _clean(options: Namespace) -> None:
    """Remove crash reports, and the prompts that are kept beside them."""
    if options.id is None:
        # A replay may have lost its report.
        replays = [path.stem for path in newest_first(crash_store.folder(), "*.replay")]
        ids = list(dict.fromkeys([*crash_store.ids(), *replays]))
    else:
        ids = [_full_id(options.id)]
    for report_id in ids:
        crash_store.remove(report_id)
    say_result(options, ids, f"Removed {count(len(ids), 'crash report')}.")


def _readable_reports() -> Iterator[CrashReport]:
    for report_id in crash_store.ids():
        try:
            yield _load(report_id)
        except NbinferError as error:
            warn(error)


def _report(given: str | None) -> CrashReport:
    if given is not None:
        return _load(_full_id(given))
    if report := next(_readable_reports(), None):
        return report
    raise NbinferError(f"There is no readable crash report in {crash_store.folder()}. NBINFER_HOME sets where to look.")


def _load(report_id: str) -> CrashReport:
    report = crash_store.load(report_id)
    report.id = report_id  # the file's name finds the replay, and its content might name any path
    return report


def _full_id(given: str) -> str:
    """It is only ever compared with the ids that exist, so it cannot name another file."""
    ids = crash_store.ids()
    if given in ids:
        return given
    matches = [known for known in ids if given and (known.startswith(given) or known.endswith(f"-{given}"))]
    if not matches:
        raise NbinferError(f"There is no crash report {given!r}. `nbinfer crash list` shows the ids.")
    if len(matches) > 1:
        raise NbinferError(
            f"{given!r} fits {len(matches)} reports, such as {' and '.join(matches[:2])}. Give more of it."
        )
    return matches[0]
