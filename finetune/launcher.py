"""What a launcher tells a process: its place among the others, and when to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

later_trials: ContextVar[int] = ContextVar("later_trials", default=0)
"""How many more trials of a sweep this process will train, after this one, on layers of the same shape.

They reuse whatever this one compiles. It is 0 outside a sweep.
"""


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


@contextmanager
def deferred_stop(marker: Path | None = None) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether to stop: after a signal, or once another process has written `marker`."""
    asked: list[float] = []

    def handle(number: int, frame: object) -> None:
        # A launcher passes on the signal that the terminal has just sent, so only a later one means "now".
        if asked and time.monotonic() - asked[0] > 3 and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.append(time.monotonic())

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield lambda: bool(asked) or (marker is not None and marker.exists())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if asked:
        raise Stopped
