"""What a command prints. Users' text is never read as markup or as terminal control codes."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Self

from finetune.launcher import is_main_process

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 30


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(text: str = "", *, every_process: bool = False) -> None:
    """Print a line; under a launcher, from the first process only."""
    if every_process or is_main_process():
        print(printable(text), flush=True)


def size(count: float) -> str:
    """A number of bytes."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with floats to four decimals."""
    if not is_main_process():
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def cell(value: object) -> Text:
        return Text(f"{value:,.4f}" if isinstance(value, float) else printable("" if value is None else str(value)))

    table = Table(*(Column(cell(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(cell, row))
    console = Console()
    if not console.is_terminal:
        console.width = 400  # A log file has no edge to wrap at.
    console.print(table)


class Progress:
    """A bar with the time left on a terminal, and otherwise a line now and then. `done` is where the work resumes."""

    def __init__(self, name: str, total: int, done: int = 0, *, speak: bool = True, bar: bool = True) -> None:
        self._name, self._total, self._first, self._done, self._speak = name, total, done, done, speak
        self._began, self._printed, self._bar = time.monotonic(), -float("inf"), None
        if speak and bar and sys.stdout.isatty():
            from rich import progress

            # The bar is short, so that the time left fits in 80 columns.
            texts = [progress.TextColumn(each, markup=False) for each in ("{task.fields[name]}", "{task.description}")]
            columns = texts[0], progress.BarColumn(20), progress.TaskProgressColumn(), texts[1]
            self._bar = progress.Progress(*columns, transient=True)
            self._task = self._bar.add_task("", total=total, completed=done, name=printable(name))

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, done: int, facts: str = "", place: str = "") -> None:
        """A line starts with `place`, or else the share done. Without `facts`, quick work prints nothing."""
        self._done, now = done, time.monotonic()
        seconds = (now - self._began) * max(self._total - done, 0) / max(done - self._first, 1)
        left = f"{timedelta(seconds=round(seconds))} left" if done > self._first or done >= self._total else ""
        text = ", ".join(filter(None, [facts, left]))
        due = now - self._printed >= _SECONDS_BETWEEN_LINES or done == self._total
        if self._bar:
            self._bar.update(self._task, completed=done, description=text)
        elif due and (facts or now - self._began >= _SECONDS_BETWEEN_LINES):
            self.line(f"{place or f'{done / max(self._total, 1):.0%}'}, {text}")
            self._printed = now

    def advance(self, more: int) -> None:
        self.update(self._done + more)

    def line(self, text: str) -> None:
        if self._speak:
            say(f"{self._name}: {text}", every_process=True)
