"""A piece of a table, whatever format it came from, and its cells as text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, time
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from finetune.errors import UserError

MOST_CHARACTERS = 10_000_000
"""In one text. A long novel has three million."""

TOO_LONG = f"over the limit of {MOST_CHARACTERS:,} characters for one text. Shorten it, or split it into several rows."

WHOLE_WITH_POINT = r"^([+-]?\d+)\.0*$"
"""A name such as 1.0, which is the same as the 1 in its first group."""

# The type that pandas 3 calls str.
_STRING: Any = (
    pd.api.types.pandas_dtype("string[pyarrow_numpy]")
    if pd.__version__.startswith("2.2")
    else pd.StringDtype("pyarrow", np.nan)
)


@dataclass
class Piece:
    """Some rows of the wanted columns, under their configured names."""

    table: str
    header: Sequence[str]
    columns: dict[str, Any]  # Arrow arrays.
    # As the user sees them: spreadsheet rows, lines of JSON, or positions from 0 in a DataFrame.
    numbers: np.ndarray
    unit: str = "row"
    # The whole table's length, where its format states it.
    total: int = 0
    # For each column that holds the codes of named classes, those names in the order of their codes.
    classes: dict[str, list[str]] = field(default_factory=dict)
    separator: str | None = None

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
        return f"{self.table}, {self.unit} {self.numbers[row]}"

    def text(self, name: str) -> Any:
        """A column as Arrow strings, with "" for an empty cell."""
        column = self.columns[name]
        if pa.types.is_nested(column.type):
            raise self._nested(name, first(column.is_valid()) or 0)
        if not (is_text(column) or pa.types.is_integer(column.type)):
            try:
                column = pa.array([as_text(cell) for cell in column.to_pylist()], pa.large_string())
            except UnicodeDecodeError:
                raise UserError(f'{self.table}: "{name}" holds bytes that are not UTF-8 text. Decode them.') from None
        column = column if column.type == pa.large_string() else column.cast(pa.large_string())
        if column.nbytes > MOST_CHARACTERS:
            row = first(pc.greater(pc.utf8_length(column), MOST_CHARACTERS))
            if row is not None:
                raise UserError(f'{self.place(row)}: "{name}" is {TOO_LONG}')
        return column.fill_null("") if column.null_count else column

    def names(self, name: str) -> Any:
        """A column of classes or categories as trimmed text, with "" for none. 1.0 and 1 are one name."""
        cells = pc.utf8_trim_whitespace(self.with_class_names(name).text(name))
        return pc.replace_substring_regex(cells, WHOLE_WITH_POINT, r"\1")

    def with_class_names(self, name: str) -> "Piece":
        """With a column's class codes, if it has any, as their names. The code -1 is a hidden label."""
        codes, names = self.columns[name], self.classes.get(name)
        # A program may have put other values in a Parquet column, and left the note on its classes.
        if not (names and pa.types.is_integer(codes.type)):
            return self
        if (row := first(pc.greater_equal(codes, len(names)).fill_null(False))) is not None:
            raise UserError(
                f'{self.place(row)}: "{name}" is {codes[row]}, but it is stored as a ClassLabel of {len(names)} '
                "classes. Correct it, or cast the column to a number."
            )
        return replace(self, columns={name: pa.array(names).take(pc.if_else(pc.less(codes, 0), None, codes))})

    def add_cells(self, name: str, cells: Sequence[Any]) -> None:
        """Add a column of Python values of any kinds, as text."""
        try:
            self.columns[name] = pa.array(cells, pa.large_string())
        except (pa.ArrowException, UnicodeError):
            texts = [self._checked_text(name, row, cell) for row, cell in enumerate(cells)]
            self.columns[name] = pa.array(texts, pa.large_string())

    def _nested(self, name: str, row: int) -> UserError:
        return UserError(
            f'{self.place(row)}: "{name}" holds a list or an object. It needs one value in each row. Name a field '
            f'of an object with a dot, as in "{name}.label".'
        )

    def _checked_text(self, name: str, row: int, cell: Any) -> str:
        if isinstance(cell, list | tuple | dict | set | np.ndarray):
            raise self._nested(name, row)
        try:
            # Half an emoji, as is left where a text was cut, cannot be stored. It becomes the replacement character.
            return as_text(cell).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except UnicodeError:
            raise UserError(f'{self.place(row)}: "{name}" holds bytes that are not UTF-8 text. Decode them.') from None


def with_inner_fields(record: dict[str, Any], depth: int) -> dict[str, Any]:
    """A record that also has the fields of its objects, down to `depth`, under names such as labels.label."""
    inner = {
        f"{outer}.{name}": cell
        for outer, value in record.items()
        if depth and isinstance(value, dict)
        for name, cell in with_inner_fields(value, depth - 1).items()
    }
    return inner | record


def as_text(cell: Any) -> str:
    """A value as a spreadsheet shows it. Spreadsheets and pandas turn the id 12 into 12.0, so that is undone."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return cell.decode()
    if pd.isna(cell):
        return ""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return str(cell.date() if isinstance(cell, datetime) and cell.time() == time() else cell)


def pandas_strings(cells: Any) -> Any:
    """Arrow's large strings as a pandas column, with no copy."""
    return _STRING.__from_arrow__(cells)


def frame_of(columns: dict[str, Any]) -> pd.DataFrame:
    """With no copy. For a few rows, building and first searching the index of names is half the cost, so it is kept."""
    frame = pd.DataFrame(dict(enumerate(columns.values())), copy=False)
    frame.columns = _index_of(tuple(columns)).view()
    return frame


@lru_cache(maxsize=64)
def _index_of(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def is_text(column: Any) -> bool:
    return bool(pa.types.is_large_string(column.type) or pa.types.is_string(column.type))


def is_blank(column: Any) -> Any:
    return pc.equal(pc.utf8_trim_whitespace(column), "")


def first(flags: Any) -> int | None:
    """The first row whose flag is set."""
    flags = np.asarray(flags)
    return int(flags.argmax()) if flags.any() else None


def quoted(cell: str) -> str:
    return f'"{cell[:60]}..."' if len(cell) > 60 else f'"{cell}"'


def pieces_of_records(
    table: str,
    header: Sequence[str],
    places: dict[str, int],
    records: Iterable[tuple[int, Sequence[Any]]],
    size: int,
    unit: str = "row",
) -> Iterator[Piece]:
    """Gather numbered records into pieces, keeping the cells at `places`."""
    records = iter(records)
    while True:
        numbers = []
        columns: list[tuple[int, list[Any]]] = [(place, []) for place in places.values()]
        for number, record in islice(records, size):
            numbers.append(number)
            for place, cells in columns:
                cells.append(record[place])
        if not numbers:
            return
        piece = Piece(table, header, {}, np.array(numbers), unit)
        for name in places:  # Each list goes as soon as Arrow has its copy.
            piece.add_cells(name, columns.pop(0)[1])
        yield piece
