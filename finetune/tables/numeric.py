"""Cells as numbers, written with a decimal point or a decimal comma. What could be either is refused."""

import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from finetune.errors import UserError
from finetune.tables.cells import Piece, first, quoted
from finetune.tables.header import HEADER_ROWS

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["", "na", "n/a", "nan", "null", "none", "<na>"], math.nan)
_TYPED = str.maketrans("−－＋．，’\u00a0\u202f\u2009", "--+.,'   ")
_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_EITHER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_NUMBER = re.compile(
    r"(?P<whole>[+-]?(?:\d*|[1-9]\d{0,2}(?P<thousands>[., '])\d{3}(?:(?P=thousands)\d{3})*))"
    r"(?:(?!(?P=thousands))(?P<decimal>[.,])(?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?"
)


class NotANumber(UserError):
    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


class Numbers:
    """Reads one table's numeric columns, piece by piece, and remembers how each column writes its numbers."""

    def __init__(self, rules: int) -> None:
        self._rules = rules
        # (column, mark, "decimal" or "thousands"), for each use that some cell has left in no doubt.
        self._uses: set[tuple[str, str, str]] = set()
        # Column -> the message for its first cell like 1.234, which was taken to have a decimal point.
        self._assumed: dict[str, str] = {}
        # Column -> its largest whole number that has no mark.
        self._whole: dict[str, float] = {}
        # Columns with a cell like 1.200.
        self._padded: set[str] = set()

    def read(self, piece: Piece, name: str, advice: str) -> np.ndarray:
        """The column as float64, with NaN for an empty cell. `advice` says what to do about a bad one."""
        if self._rules > 1 and (names := piece.classes.get(name)) and all(map(_is_number, names)):
            piece = piece.with_class_names(name)
        column = piece.columns[name]
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        else:
            values = self._parse(piece, name, pc.utf8_trim_whitespace(piece.text(name)), advice)
        if (row := first(np.isinf(values))) is not None:
            found = quoted(str(column[row].as_py()))
            raise UserError(f'{piece.place(row)}: "{name}" is {found}, not a finite number. {advice}')
        # In a table with decimal commas, 1.234 is as likely to be a thousand.
        commas = self._is_decimal_somewhere(",")
        for other, message in self._assumed.items():
            doubted = {(other, ",", "decimal"), (other, ".", "thousands")} & self._uses
            if doubted or (commas and (other, ".", "decimal") not in self._uses):
                raise UserError(message)
        return values

    def check(self, piece: Piece) -> None:
        """Once a piece's columns are read: refuse a cell like 1.200 where only the file's habits say what it is."""
        if self._rules == 1:
            return
        points = self._is_decimal_somewhere(".")
        for name, message in self._assumed.items():
            # Whoever writes three decimals in 1.200 writes 950 as 950.000. And 950 is nearer to 1234 than to 1.234.
            beside_whole = self._whole.get(name, 0) >= (1 if name in self._padded else 100)
            # Semicolons part the cells where the comma is the decimal mark.
            if (beside_whole or (piece.separator == ";" and not points)) and (name, ".", "decimal") not in self._uses:
                raise UserError(message)

    def _is_decimal_somewhere(self, mark: str) -> bool:
        return any(used == mark and use == "decimal" for _, used, use in self._uses)

    def _parse(self, piece: Piece, name: str, cells: Any, advice: str) -> np.ndarray:
        either = np.asarray(pc.match_substring_regex(cells, _EITHER))
        plain = np.asarray(pc.match_substring_regex(cells, _PLAIN)) & ~either
        values = np.full(len(cells), np.nan)
        plain_cells = cells.filter(plain)
        values[plain] = np.asarray(plain_cells.cast(pa.float64()))
        if pc.any(pc.match_substring(plain_cells, ".")).as_py():
            self._uses.add((name, ".", "decimal"))
        else:
            self._whole[name] = abs(values[plain]).max(initial=self._whole.get(name, 0))
        doubtful = []
        for row, cell in zip(np.flatnonzero(~plain).tolist(), cells.filter(~plain).to_pylist(), strict=True):
            typed = cell.translate(_TYPED)
            if re.match(_EITHER, typed):
                doubtful.append((row, typed))
            elif (value := self._value(name, typed)) is not None:
                values[row] = value
            else:
                kind = "a spreadsheet error" if re.fullmatch(r"#[\w/]+[!?]?|Err:\d+", cell) else "not a number"
                if row == 0 and piece.unit == "row" and piece.numbers[0] <= HEADER_ROWS and plain[1:].any():
                    advice = f"If this row is a second header, name the column {quoted(cell)} instead. If not: {advice}"
                raise NotANumber(f'{piece.place(row)}: "{name}" is {quoted(cell)}, {kind}. {advice}', name)
        for row, cell in doubtful:
            values[row] = self._settle(piece, row, name, cell)
        return values

    def _value(self, name: str, cell: str) -> float | None:
        if cell.lower() in _WORDS:
            return _WORDS[cell.lower()]
        if cell.lower().lstrip("+-") in ("inf", "infinity", "∞"):
            return math.inf
        parts = _NUMBER.fullmatch(cell)
        if not parts or not (parts["whole"].lstrip("+-") or parts["fraction"]):
            return None
        self._uses.update((name, parts[use], use) for use in ("decimal", "thousands") if parts[use])
        whole = parts["whole"].replace(parts["thousands"] or " ", "")
        return float(f"{whole}.{parts['fraction'] or 0}{parts['exponent'] or ''}")

    def _settle(self, piece: Piece, row: int, name: str, cell: str) -> float:
        """A cell like 1,234 or 1.234, by how the rest of its column uses that mark."""
        mark = cell[-4]
        decimal, thousands = ((name, mark, use) in self._uses for use in ("decimal", "thousands"))
        if thousands and not decimal:
            return float(cell.replace(mark, ""))
        if cell.endswith("0"):
            self._padded.add(name)
        if (mark == "." and name not in self._assumed) or (mark == "," and decimal == thousands):
            message = (
                f'{piece.place(row)}: "{name}" is "{cell}", which could be {cell.replace(mark, "")} or '
                f"{cell.replace(mark, '.')}. Save the numbers with no thousands separator. If it is a decimal, write "
                f"it as {cell.replace(mark, '.')}0."
            )
            if mark == ",":
                raise UserError(message)
            self._assumed[name] = message
        return float(cell.replace(",", "."))


def _is_number(name: str) -> bool:
    return any(map(str.isdigit, name)) and bool(_NUMBER.fullmatch(name.strip().translate(_TYPED)))
