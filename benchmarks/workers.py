"""Worker processes, so that contenders start side by side, share no state, and can fail or hang alone."""

import importlib
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

_QUIET = "quiet"
_parent: Connection | None = None


class TaskFailed(Exception):
    """The task raised, and its worker can take another."""


class WorkerLost(TaskFailed):
    """The worker died, or was ended at its time limit."""


def ask_for_quiet() -> None:
    """In a worker: return once all other work is paused, which it stays until this task ends."""
    if _parent is not None:
        _parent.send((_QUIET, None))
        _parent.recv()


class Worker:
    """Runs one task at a time. What it prints is appended to `log`."""

    def __init__(self, log: Path, preload: str | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, preload))
        self._process.start()
        theirs.close()

    @property
    def alive(self) -> bool:
        return self._process.is_alive()

    def submit(self, task: Callable[..., Any], *arguments: object) -> None:
        with suppress(OSError):  # `result` reports a dead worker.
            self._pipe.send((task, arguments))

    def result(self, limit: float | None = None, others: Iterable["Worker"] = ()) -> Any:
        """Wait at most `limit` seconds for the task, pausing `others` if it asks for quiet."""
        deadline = None if limit is None else time.monotonic() + limit
        paused: list[psutil.Process] = []
        try:
            while self._pipe.poll(None if deadline is None else max(deadline - time.monotonic(), 0)):
                kind, value = self._pipe.recv()
                if kind == "done":
                    return value
                if kind == "failed":
                    raise TaskFailed(value)
                paused += [process for other in others if other is not self for process in other._tree()]
                _each(paused, psutil.Process.suspend)
                self._pipe.send(None)
        except (EOFError, OSError):
            self.close()
            raise WorkerLost(f"died with code {self._process.exitcode}") from None
        finally:
            _each(paused, psutil.Process.resume)
        self.close()
        raise WorkerLost("ran past its time limit")

    def close(self) -> None:
        _each(self._tree(), psutil.Process.kill)
        self._process.join()

    def _tree(self) -> list[psutil.Process]:
        """The worker and all that it started, such as compilers."""
        if self.alive:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self._process.pid)
                return [process, *process.children(recursive=True)]
        return []


def _each(processes: list[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def _serve(pipe: Connection, log: Path, preload: str | None) -> None:
    global _parent
    _parent = pipe
    # As in a process of its own. Under "spawn", libraries make named locks, which would outlive a killed worker.
    multiprocessing.set_start_method(None, force=True)
    with log.open("a") as stream:
        for output in (sys.stdout, sys.stderr):
            os.dup2(stream.fileno(), output.fileno())
    if preload:
        importlib.import_module(preload)
    while True:
        try:
            task, arguments = pipe.recv()
        except EOFError:
            return
        try:
            reply = "done", task(*arguments)
        except Exception as error:
            traceback.print_exc()
            reply = "failed", f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        sys.stdout.flush()
        pipe.send(reply)
