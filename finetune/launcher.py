"""What a launcher tells a process: its place among the others, and when to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path

later_trials: ContextVar[int] = ContextVar("later_trials", default=0)
"""How many more trials of a sweep this process will train, after this one, on layers of the same shape.

They reuse whatever this one compiles. It is 0 outside a sweep.
"""

# A launcher passes on the signal that the terminal has just sent, so only a Ctrl-C this much later means "now".
_ECHO_SECONDS = 3


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def local_rank() -> int | None:
    """This process's place on its own machine, under a launcher."""
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main_process() -> bool:
    return rank() == 0


class Stopped(KeyboardInterrupt):
    """Training was asked to stop, and its state is saved."""


def _notice() -> signal.Signals:
    """The signal with which submitit warns a job that it is about to be pre-empted, or to run out of time."""
    return signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]


@contextmanager
def _handling(numbers: list[signal.Signals], handle: Callable[[int], None]) -> Iterator[None]:
    """Afterwards, a notice goes on to the handler that was there before: submitit's puts the job back in the queue."""
    received = set()

    def record(number: int, frame: object) -> None:
        received.add(number)
        handle(number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, record) for number in dict.fromkeys(numbers) if on_main_thread}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if _notice() in received and callable(handler := previous[_notice()]):
            handler(_notice(), None)


@contextmanager
def deferred_stop(marker: Path | None = None) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether to stop: after a signal, or once another process has written `marker`."""
    asked: list[float] = []

    def handle(number: int) -> None:
        if asked and time.monotonic() - asked[0] > _ECHO_SECONDS and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.append(time.monotonic())

    with _handling([signal.SIGINT, signal.SIGTERM, _notice()], handle):
        yield lambda: bool(asked) or (marker is not None and marker.exists())
    if asked:
        raise Stopped


def interrupted_by_notice() -> AbstractContextManager[None]:
    """In this block a notice is an interruption. submitit's handler raises an error, which would pass for ours."""

    def handle(number: int) -> None:
        raise Stopped

    return _handling([_notice()], handle)
