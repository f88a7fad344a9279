"""Reading, tokenising, scoring and writing at the same time."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, Full, Queue
from threading import Event
from typing import Any, TypeVar

Read = TypeVar("Read")
Prepared = TypeVar("Prepared")
Scored = TypeVar("Scored")

# torch gives up Python's lock for each operation. At the usual 5 ms, a pass of 300 operations would wait 1.5 s to get
# it back from a thread that is reading or tokenising.
_SWITCH_SECONDS = 1e-4
_LOOK_SECONDS = 0.05
_END = object()


def overlap(
    items: Iterable[Read | None],
    prepare: Callable[[Read], Prepared],
    score: Callable[[Prepared], Scored],
    write: Callable[[Iterator[Scored]], object],
) -> None:
    """`write(map(score, map(prepare, items)))`, with a thread for each stage and one item waiting between two.

    `score` runs in the caller's thread, where Ctrl-C arrives. The first error stops every stage, and is raised here.
    `items` yields None now and then while it waits for work, so that it can be stopped.
    """
    halt, errors = Event(), []
    read, prepared, scored = (_Channel(halt) for _ in range(3))

    def stage(function: Callable[[Any], object], argument: Any) -> None:
        try:
            function(argument)
        except _Halted:
            pass
        except BaseException as error:
            errors.append(error)
            halt.set()

    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        with ThreadPoolExecutor(3, "finetune-predict") as threads:
            try:
                threads.submit(stage, read.fill, items)
                threads.submit(stage, prepared.fill, map(prepare, read))
                writing = threads.submit(stage, write, iter(scored))
                stage(scored.fill, map(score, prepared))
                writing.result()
            finally:
                halt.set()
    finally:
        sys.setswitchinterval(usual)
    if errors:
        raise errors[0]


class _Halted(BaseException):
    """Another stage has failed. A writer must not take this for the end of its input."""


class _Channel:
    def __init__(self, halt: Event) -> None:
        self._queue: Queue[Any] = Queue(1)
        self._halt = halt

    def fill(self, items: Iterable[Any]) -> None:
        for item in items:
            self._put(item)
        self._put(_END)

    def _put(self, item: Any) -> None:
        while not self._halt.is_set():
            with suppress(Full):
                return None if item is None else self._queue.put(item, timeout=_LOOK_SECONDS)
        raise _Halted

    def __iter__(self) -> Iterator[Any]:
        while not self._halt.is_set():
            try:
                item = self._queue.get(timeout=_LOOK_SECONDS)
            except Empty:
                continue
            if item is _END:
                return
            yield item
        raise _Halted
