"""From the user's tables to checked rows: ids and texts as written, numbers as float64, the second table joined."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from finetune.config.data import Data, evened, listed
from finetune.config.rules import check_roles
from finetune.console import say
from finetune.errors import NoRows, UserError
from finetune.tables.cells import Piece, first, frame_of, is_blank, is_text, pandas_strings, quoted
from finetune.tables.header import MissingColumn, Wanted, plain_name
from finetune.tables.numeric import Numbers
from finetune.tables.sources import read_pieces, source_name
from finetune.tables.writers import restore

Labels = Literal["required", "optional", "none"]

MOST_ROWS = 5_000_000
"""Held in memory at once. `stream_pieces` has no limit."""

_PIECE_ROWS = 50_000

_LABEL_ADVICE = "Correct it, or leave the cell empty to skip that label. For names of classes, set task=classes."

_TOTAL = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt|average|mean|итого|合计|合計):?", re.I)


def load_rows(
    source: Any, data: Data, *, labels: Labels, extra: Sequence[str] = (), numeric: Sequence[str] = ()
) -> pd.DataFrame:
    """All rows of one source or a list of them. `extra` and `numeric` name further text and numeric columns."""
    reader = _Reader(data, labels, extra, numeric)
    frames, places = [], []
    for piece, frame in reader.read(source, _PIECE_ROWS, limited=True):
        frames.append(frame)
        places.append(replace(piece, columns={}))
    rows = frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)
    if labels != "none" and data.id:
        check_repeats(rows[data.id], places, data.id, "Ids must differ: correct one, or leave data.id unset.")
    if labels == "required":
        check_trainable(rows, data, ", ".join(dict.fromkeys(piece.table for piece in places)))
    elif labels == "optional":
        labelled = any(name in rows and _has_values(rows[name]) for name in data.targets)
        others = [name for name in rows.columns if name not in data.targets]
        rows = rows.reindex(columns=others + data.targets if labelled else others)
    return rows


def stream_pieces(
    source: Any, data: Data, *, extra: Sequence[str], numeric: Sequence[str], keep: Sequence[str], chunk_rows: int
) -> Iterator[tuple[Piece, pd.DataFrame]]:
    """`load_rows` without labels, a chunk at a time, in constant memory.

    Each frame comes with its piece, which holds the `keep` columns as they are.
    """
    reader = _Reader(data, "none", extra, numeric)
    reader.keep(keep)
    return reader.read(source, chunk_rows, limited=False)


class _Reader:
    def __init__(self, data: Data, labels: Labels, extra: Sequence[str], numeric: Sequence[str]) -> None:
        self.data, self.labels = data, labels
        self.texts = data.text_columns
        self.weight = data.weight if labels == "required" else None
        self.targets = data.targets if labels != "none" else []
        self.numeric = [*data.features, *self.targets, *filter(None, [self.weight]), *numeric]
        self.named = {*data.categories, *(self.targets if data.classes is not None else ())}
        self.columns = list(dict.fromkeys([*filter(None, [data.id]), *self.texts, *self.numeric, *extra]))
        check_roles(data, self.columns)
        optional = [name for name in self.targets if labels == "optional" and name not in (*extra, *numeric)]
        self.required = [name for name in self.columns if name not in optional]
        self.as_saved = Wanted((), encoding=data.encoding, quoting=data.quoting, even_line_ends=not data.normalize)
        inputs = [] if labels == "required" else [name for name in (*self.texts, *data.features) if name != data.id]
        self.wanted = replace(
            self.as_saved,
            required=self.required,
            optional=optional,
            targets=data.targets,
            names=data.columns,
            inputs=inputs,
        )
        if data.join is not None:
            either = list(dict.fromkeys([*self.columns, str(data.join_on)]))
            self.wanted = replace(self.wanted, required=(), optional=either)
        self.second_tables: dict[tuple[str, ...], tuple[pd.Index, pd.DataFrame]] = {}

    def keep(self, names: Sequence[str]) -> None:
        """Have each piece hold these columns too."""
        wanted = self.wanted
        more = [name for name in names if name not in wanted.required]
        self.wanted = replace(
            wanted,
            required=[*wanted.required, *more],
            optional=[name for name in wanted.optional if name not in more],
            inputs=[*wanted.inputs, *more],
        )

    def read(self, source: Any, size: int, *, limited: bool) -> Iterator[tuple[Piece, pd.DataFrame]]:
        count = 0
        for each in listed(source) or [source]:
            numbers, totals, start = Numbers(self.data.rules), TotalsRow(self.texts), count
            # A program may ask for the score of an empty text. In a file, texts that are all empty are worth a word.
            asked = self.labels != "required" and isinstance(each, pd.DataFrame)
            has_text = asked or not self.texts
            scored = self.labels == "optional" or not (limited or asked)
            pieces = read_pieces(each, self.wanted, size)
            for piece in _held(pieces, count) if limited else pieces:
                columns = self._convert(piece, numbers, [name for name in self.columns if name in piece.columns])
                totals.add(piece, {name: cells for name, cells in columns.items() if name not in self.named})
                if scored and count == 0 and not self.data.id:
                    _warn_of_unused_id(piece)
                has_text = has_text or not _all_blank([columns[name] for name in self.texts if name in columns])
                if missing := tuple(name for name in self.required if name not in columns):
                    columns |= self._joined(piece, missing)
                ids = columns[self.data.id] if self.data.id else pa.array(np.arange(count, count + len(piece)))
                columns = {self.data.id_column: ids} | {name: columns[name] for name in self.columns if name in columns}
                count += len(piece)
                yield piece, frame_of({name: _for_pandas(cells) for name, cells in columns.items()})
            totals.check()
            if count == start and not (self.labels == "none" and isinstance(each, pd.DataFrame)):
                raise NoRows(_no_rows(each))
            if not has_text:
                empty = f'{source_name(each)}: "{self.texts[0]}" is empty in every row.'
                if self.labels == "required":
                    raise UserError(f"{empty} Fill in the texts.")
                say(empty)

    def _convert(self, piece: Piece, numbers: Numbers, names: Sequence[str]) -> dict[str, Any]:
        columns = {}
        for name in names:
            if name in self.named:
                columns[name] = piece.names(name)
            elif name in self.numeric:
                values = numbers.read(piece, name, _LABEL_ADVICE if name in self.targets else "Correct it.")
                if name == self.weight and (row := first(~(values >= 0))) is not None:
                    found = "empty" if np.isnan(values[row]) else f"{values[row]:g}"
                    raise UserError(f'{piece.place(row)}: the weight "{name}" is {found}. Give a weight of 0 or more.')
                # A feature that a template also uses stays text, in a form that converts to a float.
                columns[name] = pa.array(values) if name in self.texts else values
            elif name == self.data.id:
                columns[name] = _ids(piece, name)
            else:
                columns[name] = piece.text(name) if name in self.texts else pc.utf8_trim_whitespace(piece.text(name))
        numbers.check(piece)
        return columns

    def _joined(self, piece: Piece, names: tuple[str, ...]) -> dict[str, Any]:
        """The columns that the piece lacks, from the second table, which is read only when it is needed."""
        key, table = str(self.data.join_on), source_name(self.data.join)
        if key not in piece.columns:
            advice = f'It is needed to take "{names[0]}" from the second table.'
            raise MissingColumn(piece.table, key, piece.header, advice)
        if names not in self.second_tables:
            try:
                self.second_tables[names] = self._second_table(key, names)
            except MissingColumn as error:
                if error.column == key:
                    raise
                both = f"{piece.table}, joined with {table},"
                raise MissingColumn(both, error.column, [*piece.header, *error.header]) from None
        keys, second = self.second_tables[names]
        wanted = self._keys(piece, key)
        places = keys.get_indexer(wanted)
        if (row := first(places < 0)) is not None:
            raise UserError(
                f'{piece.place(row)}: "{key}" is {quoted(wanted[row])}, which the second table, {table}, does not '
                "have. Add it there, or name a table that has it."
            )
        return {name: second[name].array.take(places) for name in names}

    def _keys(self, piece: Piece, name: str) -> pd.Index:
        keys = pc.utf8_trim_whitespace(piece.text(name)).to_pylist()
        return pd.Index(list(map(evened, keys)) if self.data.normalize else keys, dtype=object)

    def _second_table(self, key: str, names: Sequence[str]) -> tuple[pd.Index, pd.DataFrame]:
        wanted = replace(self.as_saved, required=[key, *names])
        frames, keys, places = [], [], []
        for source in listed(self.data.join):
            numbers = Numbers(self.data.rules)
            for piece in _held(read_pieces(source, wanted, _PIECE_ROWS), 0):
                columns = self._convert(piece, numbers, names)
                frames.append(pd.DataFrame({name: _for_pandas(cells) for name, cells in columns.items()}))
                keys.append(self._keys(piece, key))
                places.append(piece)
        if not frames:
            raise UserError(_no_rows(self.data.join))
        index = keys[0].append(keys[1:])
        check_repeats(index.to_series(), places, key, "The second table needs one row for each key.")
        return index, pd.concat(frames, ignore_index=True)


def _no_rows(source: Any) -> str:
    return f"{source_name(source)} has no rows of data. Add some, or name another table."


def _warn_of_unused_id(piece: Piece) -> None:
    """Scores that come back under an `id` which is not the file's would be joined to the wrong rows."""
    if "id" in map(plain_name, piece.header):
        say(
            f'The "id" of the predictions is the row number, not the "id" of {piece.table}. '
            "To keep that one, set data.id (in predict, id)."
        )


def _all_blank(columns: Sequence[Any]) -> bool:
    """False for no columns, since the texts are then in the second table."""
    return bool(columns) and all(is_text(cells) and np.all(is_blank(cells)) for cells in columns)


def _held(pieces: Iterator[Piece], before: int) -> Iterator[Piece]:
    """Pieces that will be held in memory together, after `before` other rows."""
    count = 0
    for piece in pieces:
        count += len(piece)
        if before + max(count, piece.total) > MOST_ROWS:
            raise UserError(
                f"{piece.table} takes the table past the limit of {MOST_ROWS:,} rows held in memory. Train on a "
                "sample. To score more rows than that, use finetune predict, which streams them."
            )
        yield piece


def _for_pandas(cells: Any) -> Any:
    if not isinstance(cells, pa.Array):
        return cells
    return pandas_strings(cells if cells.type == pa.large_string() else cells.cast(pa.large_string()))


def _ids(piece: Piece, name: str) -> Any:
    ids = piece.text(name)
    if (row := first(is_blank(ids))) is not None:
        raise UserError(
            f'{piece.place(row)}: the id "{name}" is empty. Fill it in, or delete the row if it holds totals, units '
            "or a note."
        )
    if first(pc.starts_with(ids, "'")) is None:
        return ids
    return pa.array(restore(pd.Series(_for_pandas(ids))).tolist(), pa.large_string())


def check_repeats(values: "pd.Series[str]", pieces: Sequence[Piece], name: str, advice: str) -> None:
    if (again := first(values.duplicated())) is None:
        return
    starts = np.cumsum([0, *map(len, pieces)])

    def place(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return pieces[index].place(row - starts[index])

    value = values.iloc[again]
    earlier = place(first(values == value) or 0)
    raise UserError(f'{place(again)}: "{name}" is {quoted(value)}, which is repeated from {earlier}. {advice}')


def _has_values(column: "pd.Series[Any]") -> bool:
    return bool((column.notna() & (column != "")).any())


def check_trainable(rows: pd.DataFrame, data: Data, table: str) -> None:
    for key, names in (("data.targets", data.targets), ("data.features", data.features)):
        for name in names:
            if not _has_values(rows[name]):
                raise UserError(f'{table}: "{name}" is empty in every row. Fill it in, or take it out of {key}.')
    if data.weight and not rows[data.weight].any():
        raise UserError(f'{table}: the weight "{data.weight}" is 0 in every row, so there is nothing to learn from.')


class TotalsRow:
    """Watches for a last row that sums the others up, which would otherwise be trained on as a huge label."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.sums: dict[str, np.ndarray] = {}  # Each numeric column's sum, and its count of cells that are not 0.
        self.last: tuple[Piece, dict[str, Any]] | None = None

    def add(self, piece: Piece, columns: dict[str, Any]) -> None:
        if piece.unit == "row":  # Only spreadsheets have one.
            for name, cells in columns.items():
                if isinstance(cells, np.ndarray):
                    self.sums[name] = self.sums.get(name, 0) + np.array([np.nansum(cells), (abs(cells) > 0).sum()])
            self.last = piece, {name: cells[-1] for name, cells in columns.items()}

    def check(self) -> None:
        if self.last is None:
            return
        piece, row = self.last
        words = {name: str(cell.as_py() or "").strip() for name, cell in row.items() if name not in self.sums}
        texts = [words[name] for name in self.texts if name in words]
        signs = [
            any(_TOTAL.fullmatch(word) for word in words.values()),
            bool(texts) and not any(texts),
            any(
                count > 3 and row[name] and np.isclose(total, 2 * row[name])
                for name, (total, count) in self.sums.items()
            ),
        ]
        if sum(signs) >= 2:
            raise UserError(f"{piece.place(-1)} looks like a row of totals, not a text to score. Delete it.")
