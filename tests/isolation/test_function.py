"""@isolated, with real processes and real faults."""

import contextlib
import ctypes
import gc
import io
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from nbinfer import EngineCrashed, NbinferError, NbinferWarning, isolated
from nbinfer.crash import death, environment
from nbinfer.state import crash_store
from tests.support import all_gone, wait_until

pytestmark = pytest.mark.usefixtures("home")


def run_script(folder, source):
    (folder / "script.py").write_text(source)
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, stdout=subprocess.PIPE, text=True)


def test_a_call_runs_elsewhere_in_the_callers_folder_and_environment(tmp_path, monkeypatch):
    @isolated
    def look(first, *rest, scale=1):
        """Looks around."""
        facts = os.getcwd(), os.environ["COLOUR"], sys.stdin.read(), "torch" in sys.modules
        return os.getpid(), (first + sum(rest)) * scale, facts

    (tmp_path / "pickle.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "teal")
    pid, total, facts = look(1, 2, 3, scale=10)
    assert pid != os.getpid()
    assert (total, facts) == (60, (str(tmp_path), "teal", "", False))
    assert (look.__name__, look.__doc__) == ("look", "Looks around.")


def test_methods_work_from_threads_and_leave_the_class_alone():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @isolated
        def times(self, number):
            return Scaler(self.factor * number)

    initializer = Scaler.__init__
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(Scaler(2).times, [1, 2, 3]))
    assert [(type(result), result.factor) for result in results] == [(Scaler, 2), (Scaler, 4), (Scaler, 6)]
    assert Scaler.__init__ is initializer


def test_a_script_needs_no_main_guard_and_recursion_needs_no_more_processes(tmp_path):
    (tmp_path / "neighbour.py").write_text("BASE = 1")
    source = """
import os, neighbour
from nbinfer import isolated
print("top")
@isolated
def pids(depth):
    return {os.getpid()} | (pids(depth - 1) if depth > neighbour.BASE else set())
print(len(pids(4)))
"""
    assert run_script(tmp_path, source).communicate()[0] == "top\n1\n"


def test_output_is_live_and_written_by_the_calling_thread(tmp_path, capsys):
    class Watcher(io.StringIO):
        def write(self, text):
            assert threading.current_thread() is threading.main_thread()
            (tmp_path / "seen").touch()
            return super().write(text)

    @isolated
    def talk():
        ctypes.CDLL(None).printf(b"native\n")
        while not (tmp_path / "seen").exists():
            time.sleep(0.01)
        os.write(2, b"bad \xff\n")
        print("é" * 200_000)

    with contextlib.redirect_stdout(Watcher()) as output:
        talk()
    assert output.getvalue() == "native\n" + "é" * 200_000 + "\n"
    assert capsys.readouterr().err == "bad \ufffd\n"


def test_exceptions_keep_their_type_message_and_traceback():
    class Awkward(ValueError):
        def __init__(self, row, column):
            super().__init__(f"bad cell {row}:{column}")
            self.row, self.lock = row, threading.Lock()

    @isolated
    def fail(awkward):
        if awkward:
            raise Awkward(3, 4)
        Path("/no/such/file").read_text()

    with pytest.raises(FileNotFoundError) as caught:
        fail(False)
    assert caught.value.filename == "/no/such/file"
    assert 'Path("/no/such/file").read_text()' in str(caught.value.__cause__)
    assert "nbinfer/isolation" not in str(caught.value.__cause__)
    with pytest.raises(Awkward, match=r"^bad cell 3:4$") as caught:
        fail(True)
    assert caught.value.row == 3


def test_nothing_that_comes_back_imports_a_library(tmp_path, monkeypatch):
    (tmp_path / "risky.py").write_text("class Thing:\n    size = 5\nclass Failure(KeyError): pass")
    monkeypatch.syspath_prepend(tmp_path)

    @isolated
    def use(fail):
        import risky

        if fail:
            raise risky.Failure("gone")
        return risky.Thing()

    with pytest.raises(KeyError, match="gone") as caught:
        use(True)
    assert type(caught.value).__name__ == "Failure"
    with pytest.warns(NbinferWarning, match="sealed, because it needs risky"):
        thing = use(False)
    assert isolated(lambda things: things[0].size)([thing]) == 5
    assert "risky" not in sys.modules
    assert thing.unseal().size == 5
    del sys.modules["risky"]


def test_what_cannot_travel_is_named():
    with pytest.raises(NbinferError, match="the argument lock of <lambda>, but it cannot be pickled"):
        isolated(lambda lock: None)(lock=threading.Lock())
    with pytest.raises(NbinferError, match="finished, but its result cannot be pickled"):
        isolated(lambda: threading.Lock())()
    with pytest.raises(TypeError, match="generator"):
        isolated(lambda: (yield))


def test_a_segfault_gives_a_stored_report_without_output_or_secrets(tmp_path):
    @isolated
    def crash():
        print("private words")
        with (tmp_path / "runs").open("a") as runs:
            runs.write("x")
        ctypes.string_at(8, len("private prompt"))

    with pytest.raises(EngineCrashed, match=r"SIGSEGV.*line \d+ .* in crash.\n +ctypes.string_at\(8") as caught:
        crash()
    report = caught.value.report
    assert (report.kind, report.signal, report.from_outside) == ("segfault", "SIGSEGV", False)
    assert 8 <= int(report.fault_address, 16) < 32
    assert "in crash" in report.python_stack
    assert "ctypes" in report.native_stack
    assert crash_store.load(report.id) == report
    for word in ("private words", "private prompt", "bisect", "replay"):
        assert word not in Path(report.path).read_text()
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda: os.abort(), "abort", r"\(SIGABRT\) at line"),
        (lambda: os._exit(0), "exit", r"\(exit code 0\) at line"),
        (lambda: sys.exit(3), "exit", r"\(exit code 3\) at line"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed", r"\(SIGKILL\)\."),
    ],
)
def test_other_deaths(function, kind, words):
    with pytest.raises(EngineCrashed, match=words) as caught:
        isolated(function)()
    assert caught.value.report.kind == kind


def test_a_kill_while_the_oom_counter_rises_is_for_lack_of_memory(monkeypatch):
    monkeypatch.setattr(death, "out_of_memory_kills", lambda: sys.maxsize)
    with pytest.raises(EngineCrashed, match="for lack of memory"):
        isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))()


def test_an_unwritable_home_does_not_hide_the_crash(home):
    home.write_text("a file in the way")
    with pytest.raises(EngineCrashed, match=r"(?s)SIGSEGV.*not saved") as caught:
        isolated(lambda: ctypes.string_at(0))()
    assert caught.value.report.path is None


def test_nothing_is_left_behind(tmp_path, capsys):
    @isolated
    def litter(crash):
        sys.unclosed = (tmp_path / "notes").open("w")
        sys.unclosed.write("kept")
        print(subprocess.Popen(["sleep", "600"]).pid)
        if crash:
            os.abort()

    environment.describe()  # opens the GPU's driver for good, where there is one
    gc.collect()
    me = psutil.Process()
    descriptors, children = me.num_fds(), set(me.children())
    with pytest.raises(EngineCrashed):
        litter(True)
    litter(False)
    assert me.num_fds() <= descriptors
    assert set(me.children()) <= children
    assert (tmp_path / "notes").read_text() == "kept"
    sleepers = set(map(int, capsys.readouterr().out.split()))
    assert len(sleepers) == 2
    wait_until(lambda: all_gone(process for process in psutil.process_iter() if process.pid in sleepers))


def test_killing_the_caller_ends_all_that_it_started(tmp_path):
    source = """
import ctypes, subprocess
from nbinfer import isolated
@isolated
def hang():
    subprocess.Popen(["sleep", "600"])
    print("started")
    ctypes.PyDLL(None).sleep(600)
hang()
"""
    with run_script(tmp_path, source) as script:
        assert script.stdout.readline() == "started\n"
        family = psutil.Process(script.pid).children(recursive=True)
        script.kill()
    assert len(family) == 3
    wait_until(lambda: all_gone(family))
