"""Training that outlasts `accelerate launch` with one process.

On SIGTERM or Ctrl-C, that launcher gives all of its descendants five seconds and then kills them, and no setting
changes this. A large checkpoint takes longer. So the work is done by a process that is not its descendant, and its
child only passes on signals and the exit status.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from finetune.launcher import local_rank


def under_hasty_launcher() -> bool:
    # accelerate always sets the first. With several processes it goes through torchrun, which sets the second.
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ and local_rank() is None


def run_detached(work: Callable[[], int]) -> int:
    """The exit status of `work`, which both processes return. Call it before any thread or CUDA has started."""
    ours, theirs = socket.socketpair()
    if child := os.fork():
        theirs.close()
        os.waitpid(child, 0)
        return _stand_in(ours)
    if os.fork():  # The child ends at once, which takes its own child, the worker, out of the launcher's tree.
        os._exit(0)
    ours.close()
    theirs.sendall(b"%d\n" % os.getpid())
    threading.Thread(target=_stop_when_alone, args=[theirs], daemon=True).start()
    status = 1
    try:
        status = work()
    finally:
        with suppress(OSError):
            theirs.sendall(b"%d\n" % status)
    return status


def _stand_in(worker: socket.socket) -> int:
    forwarded: list[int] = []
    with worker, worker.makefile("rb") as lines:
        pid = int(lines.readline())

        def forward(number: int, frame: object) -> None:
            forwarded.append(number)
            with suppress(ProcessLookupError):
                os.kill(pid, number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, forward)
        if status := lines.read():
            return int(status)
    if forwarded:
        return 128 + forwarded[-1]
    print("The training process was killed. The same command carries on from what was saved.", file=sys.stderr)
    return 128 + signal.SIGKILL


def _stop_when_alone(stand_in: socket.socket) -> None:
    """Once the stand-in has been killed, save and stop: nothing may train on unseen."""
    with suppress(OSError):
        stand_in.recv(1)
    # The launcher reads our errors through a pipe. It waits a little longer while that is open, and then breaks it.
    os.dup(2)
    os.dup2(1, 2)
    os.kill(os.getpid(), signal.SIGTERM)
    with suppress(OSError):
        os.write(1, b"\nThe launcher has stopped waiting. Process %d ends when it has saved.\n" % os.getpid())
