"""crash list, show, export and clean, and the quarantine commands."""

import json
import os
import re
from pathlib import Path

import pytest

from nbinfer.cli import main
from nbinfer.crash.diagnosis import explain
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.messages import Open, Request, SamplingParams, Submit
from nbinfer.protocol.quarantine import Quarantine
from nbinfer.state import crash_store, quarantine

OLDER, NEWER = "20260101-000000-aaaaaa", "20260102-000000-bbbbbb"
TOKEN = "hf_" + "a1" * 15


@pytest.fixture
def command(home, capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def _reports(home):
    log = f"\x1b[2J{Path.home()}/notes /home/ada/x {TOKEN}\n````\n# not a heading"
    request = Request(0, messages=[{"role": "user", "content": f"my diary\n{TOKEN}"}], settings=0)
    replay = crash_store.Replay(Open("model", {}), [Submit([request], [SamplingParams({"top_k": 3})])])
    for age, name in enumerate([OLDER, NEWER]):
        report = CrashReport(id=name, time="", kind="exception", error="<img src=x> @someone", log_tail=log)
        explain(report)
        crash_store.save(report, replay)
        os.utime(report.path, (age, age))


def test_list_and_show(command):
    assert [report["id"] for report in json.loads(command("crash list --json").out)] == [NEWER, OLDER]
    for given, found in (("", NEWER), (OLDER, OLDER), ("20260101", OLDER), ("aaaaaa", OLDER)):
        assert json.loads(command(f"crash show {given} --json").out)["id"] == found
    assert "fits 2 reports" in command("crash show 2026", status=1).err
    shown = command("crash show").out
    assert "\\x1b[2J" in shown
    assert "\x1b" not in shown + command("crash show --json").out + command("crash export").out


@pytest.mark.parametrize("action", ["show", "clean", "export", "replay", "bisect"])
def test_an_id_is_never_a_path(command, home, action):
    outside = home / "outside.json"
    outside.write_bytes((crash_store.folder() / f"{NEWER}.json").read_bytes())
    for given in ("../outside", home / "outside", "*"):
        assert "no crash report" in command(f"crash {action} {given}", status=1).err
    assert outside.exists()


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1, "id"', b"[]", b"\xff", b'{"format_version": 99}'])
def test_a_damaged_report_hides_no_other(command, content):
    (crash_store.folder() / f"{NEWER}.json").write_bytes(content)
    listed = command("crash list --json")
    assert [report["id"] for report in json.loads(listed.out)] == [OLDER]
    assert NEWER in listed.err
    assert json.loads(command("crash show --json").out)["id"] == OLDER
    assert re.search("is damaged|newer nbinfer", command(f"crash show {NEWER}", status=1).err)
    command(f"crash clean {NEWER}")
    assert crash_store.ids() == [OLDER]


def test_a_missing_or_damaged_replay_file_is_explained(command):
    (crash_store.folder() / f"{OLDER}.replay").unlink()
    (crash_store.folder() / f"{NEWER}.replay").write_text("{")
    assert "no replay file" in command(f"crash replay {OLDER}", status=1).err
    assert "is damaged" in command("crash bisect", status=1).err


def test_clean_leaves_no_prompt_behind(command):
    (crash_store.folder() / f"{OLDER}.json").unlink()
    command("crash clean")
    assert not list(crash_store.folder().iterdir())
    assert json.loads(command("crash list --json").out) == []


def test_export_is_safe_to_share(command):
    plain, with_prompts = command("crash export").out, command("crash export --prompts").out
    assert "my diary" in with_prompts
    assert "my diary" not in plain
    for markdown in (plain, with_prompts):
        assert not any(private in markdown for private in (TOKEN, "/home/ada", f"{Path.home()}/notes"))
        prose = re.sub(r"^(`{3,})text\n.*?\n\1`*$", "", markdown, flags=re.MULTILINE | re.DOTALL)
        assert "not a heading" not in prose
        assert "\\<img src=x\\> \\@someone" in prose


def test_quarantines_are_listed_and_cleared(command, home):
    for kernel in ("rope", "attention"):
        quarantine.save(Quarantine(kernel, "a device", "It crashed.", NEWER))
    (home / "quarantine" / "broken.json").write_text("{")
    listed = command("quarantine list")
    assert "rope" in listed.out
    assert "broken.json" in listed.err
    command("quarantine clear rope")
    assert [record["kernel"] for record in json.loads(command("quarantine list --json").out)] == ["attention"]
    assert json.loads(command("quarantine clear --json").out) == {"cleared": 2}
    assert command("quarantine list --json") == ("[]\n", "")
