"""Tables written a chunk at a time, as CSV, JSON Lines or Parquet."""

import re
from pathlib import Path
from typing import IO

import pandas as pd

_FORMULA = r"\s*(?:=|[-+@].*[(|!])"
"""The start of a cell that a spreadsheet would run. -5, +44 20 and @name can call nothing, and are left alone."""


def write_csv(frame: pd.DataFrame, file: str | Path | IO[str], header: bool = True) -> None:
    """UTF-8, with floats that read back exactly. Text is unchanged, except that a formula gets a leading '."""
    texts = [name for name, kind in frame.dtypes.items() if pd.api.types.is_string_dtype(kind)]
    frame = frame.assign(**{str(name): _as_text(frame[name].astype("str")) for name in texts})
    names = [re.sub(f"(?s)^(?={_FORMULA})", "'", str(name)) for name in frame.columns]
    frame.to_csv(file, index=False, header=names if header else False, lineterminator="\n", encoding="utf-8")


def restore(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Cells that `write_csv` wrote, as they were before."""
    return cells.str.replace(f"(?s)^'({_FORMULA})", r"\1", regex=True)


def _as_text(cells: "pd.Series[str]") -> "pd.Series[str]":
    return cells.mask(cells.str.contains(f"(?s)^{_FORMULA}"), "'" + cells)
