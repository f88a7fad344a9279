"""What a command prints. Users' text is never read as markup or as terminal control codes."""

import os
import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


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
