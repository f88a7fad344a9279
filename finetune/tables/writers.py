"""Tables written a chunk at a time, as CSV, JSON Lines or Parquet."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import pandas as pd

from finetune.errors import UserError

Writer = Callable[[Iterable[pd.DataFrame], Path], None]

_FORMULA = r"\s*(?:=|[-+@].*[(|!])"
"""The start of a cell that a spreadsheet would run. -5, +44 20 and @name can call nothing, and are left alone."""


def write_csv(frame: pd.DataFrame, file: str | Path | IO[str], header: bool = True) -> None:
    """UTF-8, with floats that read back exactly. Text is unchanged, except that a formula gets a leading '."""
    texts = [name for name, kind in frame.dtypes.items() if pd.api.types.is_string_dtype(kind)]
    cells = {str(name): _escape_formulas(frame[name].astype("string").fillna("")) for name in texts}
    names = [re.sub(f"(?s)^(?={_FORMULA})", "'", str(name)) for name in frame.columns]
    # Before Python 3.13, the csv module leaves a lone \r unquoted, and readers take it for the end of the row.
    returns = "\r" in "".join(names) or any(each.str.contains("\r", regex=False).any() for each in cells.values())
    frame.assign(**cells).to_csv(
        file,
        index=False,
        header=names if header else False,
        lineterminator="\n",
        encoding="utf-8",
        quoting=csv.QUOTE_NONNUMERIC if returns else csv.QUOTE_MINIMAL,
    )


def restore(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Cells that `write_csv` wrote, as they were before."""
    return cells.str.replace(f"(?s)^'({_FORMULA})", r"\1", regex=True)


def _escape_formulas(cells: "pd.Series[str]") -> "pd.Series[str]":
    return cells.mask(cells.str.contains(f"(?s)^{_FORMULA}"), "'" + cells)


def writer_for(path: Path) -> Writer:
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise UserError(f"output={path} must end in {', '.join(_WRITERS)}, or in / for a folder. Rename it.")
    return writer


def _csv(frames: Iterable[pd.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for index, frame in enumerate(frames):
            write_csv(frame, file, header=index == 0)


def _json_lines(frames: Iterable[pd.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for frame in frames:  # pandas' own writer rounds.
            for record in frame.to_dict("records"):
                # JSON has no NaN and no dates, which a kept column may hold.
                known = {name: None if cell != cell else cell for name, cell in record.items()}
                file.write(json.dumps(known, ensure_ascii=False, default=str) + "\n")


def _parquet(frames: Iterable[pd.DataFrame], path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    with ExitStack() as stack:
        file = None
        for frame in frames:
            # pandas cannot read its own notes on a column of lists.
            table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
            file = file or stack.enter_context(parquet.ParquetWriter(path, table.schema))
            file.write_table(table.cast(file.schema))


_WRITERS: dict[str, Writer] = {".csv": _csv, ".jsonl": _json_lines, ".parquet": _parquet}
SUFFIXES = tuple(_WRITERS)
