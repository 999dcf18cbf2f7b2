"""Container limits, read from file trees laid out as the kernel lays them out; folders; the watchdog."""

import os
import socket
import time

import pytest

from nbinfer import ConfigError
from nbinfer.supervisor.process.watchdog import Watchdog
from nbinfer.system.folders import RunFolder
from nbinfer.system.limits import available_memory, cpu_threads, out_of_memory_kills
from nbinfer.system.processes import Worker

V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "10\n",
    "sys/fs/cgroup/pod/job/memory.events": "oom 5\noom_kill 3\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
# Inside a container, the group's own name does not exist under the mount.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
    "sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 3\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [V1, V2], ids=["v1", "v2"])
def test_container_limits_hold(tmp_path, monkeypatch, files):
    monkeypatch.delenv("NBINFER_THREADS", raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (available_memory(tmp_path), cpu_threads(tmp_path), out_of_memory_kills(tmp_path)) == (500, 1, 3)


def test_threads_can_be_chosen(monkeypatch):
    monkeypatch.setenv("NBINFER_THREADS", "3")
    assert cpu_threads() == 3
    monkeypatch.setenv("NBINFER_THREADS", "many")
    with pytest.raises(ConfigError, match="NBINFER_THREADS"):
        cpu_threads()


def test_only_abandoned_run_folders_are_swept():
    abandoned, in_use = RunFolder(), RunFolder()
    abandoned.unlock()
    for folder in (abandoned, in_use):
        os.utime(folder.path, (0, 0))
    sweeper = RunFolder()
    assert not abandoned.path.exists()
    for folder in (in_use, sweeper):
        assert folder.path.stat().st_mode & 0o777 == 0o700
        folder.path.rmdir()
        folder.unlock()


def test_slow_progress_idleness_and_a_sleeping_machine_are_no_hangs(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    watchdog = Watchdog(os.getpid(), hang_timeout=5)

    def hung_after(seconds, ticks, busy=True, starting=False):
        nonlocal now
        now += seconds
        return watchdog.is_hung(ticks, busy, starting)

    assert not any(hung_after(1, ticks=second // 4) for second in range(100))
    assert not any(hung_after(1, ticks=99, busy=False) for _ in range(100))
    assert not hung_after(8 * 3600, ticks=99)
    assert [hung_after(1, ticks=99) for _ in range(5)] == [False] * 4 + [True]
    assert not any(hung_after(1, ticks=100, starting=True) for _ in range(30))


ECHO = """
import json, sys, time
from nbinfer.system.processes import answer_parent
for line in sys.stdin:
    print("This is no answer.")
    seconds, text = json.loads(line)
    time.sleep(seconds)
    answer_parent(text or sys.exit())
"""


def test_a_worker_answers_falls_silent_or_ends(tmp_path, monkeypatch, request):
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    socket.setdefaulttimeout(0.01)  # as a notebook may have done
    request.addfinalizer(lambda: socket.setdefaulttimeout(None))
    for question, timeout, error in (([600, "late"], 0.1, TimeoutError), ([0, ""], 1e12, ChildProcessError)):
        request.addfinalizer((worker := Worker("echo")).close)
        assert worker.ask([0.05, text := "ü\n" * 500_000]) == text
        with pytest.raises(error):
            worker.ask(question, timeout)
