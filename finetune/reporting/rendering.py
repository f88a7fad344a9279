"""Numbers and tables as a page or a terminal shows them. A page is one file, and has no scripts."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from finetune.console import printable, say, show_table
from finetune.launcher import is_main_process
from finetune.runs.files import write_text


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # Classes in page.css.
    # Shown smaller, after the text: a figure's interval.
    aside: str = ""


@dataclass(frozen=True)
class Table:
    """The first cell of each row names it."""

    header: list[Cell]
    rows: list[list[Cell]]
    note: str = ""

    def turned(self) -> "Table":
        header, *rows = map(list, zip(self.header, *self.rows, strict=True))
        # A column's name is aligned as its cells are.
        header = [
            Cell(name.text, "number" * ("number" in cell.style)) for name, cell in zip(header, rows[0], strict=True)
        ]
        return Table(header, rows, self.note)

    def show(self) -> None:
        def plain(cell: Cell) -> str:
            text = f"{cell.text} *" if "marked" in cell.style else cell.text
            return f"{text} ({cell.aside})" if cell.aside else text

        show_table([cell.text for cell in self.header], ([plain(cell) for cell in row] for row in self.rows))
        if self.note:
            say(self.note)


def heading(names: Sequence[str], figures: Sequence[str]) -> list[Cell]:
    return [*map(Cell, names), *(Cell(name, "number") for name in figures)]


def number(value: float | None, sign: str = "", like: float = 1, fewer: int = 0) -> str:
    """With four decimals, or as many as give a number the size of `like` four or five digits, less `fewer`."""
    if value is None or not math.isfinite(value):
        return "–"
    size = math.floor(math.log10(abs(like))) if like and math.isfinite(like) else 0
    decimals = min(12, 3 - size) if size < -1 else min(4, max(0, 4 - size))
    return f"{value:{sign}z,.{max(0, decimals - fewer)}f}"


def figure(record: Mapping[Any, Any], name: str, sign: str = "", like: float = 1, style: str = "") -> Cell:
    """The figure `name`, with its interval, from a row of `Estimate.named` columns."""
    value, low, high = (number(record[name + end], sign, like, fewer=1) for end in ("", "_low", "_high"))
    return Cell(value, f"number {style}".strip(), f"{low} to {high}" if low != "–" else "")


def counted(count: int) -> Cell:
    return Cell(f"{count:,}", "number quiet")


def file_names(sources: Sequence[Any]) -> str:
    """The input's name on a page, which may be passed on, and so holds no path."""
    names = [Path(each).name if isinstance(each, str | Path) else "a table in memory" for each in sources]
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1:,} more"


def write_page(path: str | Path, template: str, parts: Mapping[str, Any]) -> None:
    if not is_main_process():
        return
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(re.sub("\r\n?", "\n", value)) if type(value) is str else value,
    )
    environment.globals |= {"number": number, "clip": np.clip}
    write_text(path, environment.get_template(template).render(parts))
