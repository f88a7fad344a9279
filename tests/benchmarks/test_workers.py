import os
import time

import psutil
import pytest

from benchmarks.workers import TaskFailed, Worker, WorkerLost, ask_for_quiet


@pytest.fixture
def start(tmp_path):
    workers = []

    def start():
        workers.append(Worker(tmp_path / "log"))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()


def test_a_worker_outlives_an_error_but_not_its_time_limit(start, tmp_path):
    worker = start()
    worker.submit(int, "x")
    with pytest.raises(TaskFailed, match="ValueError: invalid literal"):
        worker.result()
    assert "Traceback" in (tmp_path / "log").read_text()
    worker.submit(time.sleep, 60)
    with pytest.raises(WorkerLost, match="time limit"):
        worker.result(0.1)
    assert not worker.alive


def test_a_crash_is_reported(start):
    worker = start()
    worker.submit(os._exit, 3)
    with pytest.raises(WorkerLost, match="code 3"):
        worker.result()


def test_others_are_paused_only_until_a_quiet_task_ends(start, monkeypatch):
    timed, other = start(), start()
    other.submit(os.getpid)
    pid, calls = other.result(), []
    for name in ("suspend", "resume"):
        monkeypatch.setattr(psutil.Process, name, lambda process, name=name: calls.append((name, process.pid)))
    timed.submit(ask_for_quiet)
    timed.result(others=[timed, other])
    assert calls == [("suspend", pid), ("resume", pid)]
