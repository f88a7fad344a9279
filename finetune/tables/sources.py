"""Any source as pieces of a table: a file, a Hub or saved data set, a DataFrame or a `datasets.Dataset`."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from finetune.errors import UserError, suggest, user_path
from finetune.tables.cells import Piece
from finetune.tables.delimited import find_layout, read_delimited, read_json
from finetune.tables.header import Wanted
from finetune.tables.workbook import read_workbook

WORKBOOKS = (".xlsx", ".xlsm")
UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".7z", ".pkl", ".pickle", ".feather", ".arrow")


@dataclass(frozen=True)
class EncodedFile:
    """A file that has its own encoding, whatever the other tables' is."""

    path: str
    encoding: str

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path


def read_pieces(source: Any, wanted: Wanted, size: int) -> Iterator[Piece]:
    """The source's wanted columns, `size` rows at a time."""
    if isinstance(source, EncodedFile):
        yield from read_pieces(source.path, replace(wanted, encoding=source.encoding), size)
    elif isinstance(source, pd.DataFrame):
        yield from _read_frame(source, wanted, size)
    elif isinstance(source, str) and source.startswith("hf://"):
        yield from _read_dataset(_hub_dataset(source), source, wanted, size)
    elif isinstance(source, str | os.PathLike):
        try:
            yield from _read_path(source, wanted, size)
        except OSError as error:
            raise UserError(f"{source} cannot be read: {error.strerror or error}.") from None
    elif hasattr(source, "with_format"):
        yield from _read_dataset(source, "The data set", wanted, size)
    else:
        raise UserError(
            f"A table must be a path, a DataFrame or a datasets.Dataset, but this is of type {type(source).__name__}."
        )


def source_name(source: Any) -> str:
    if isinstance(source, list):
        return ", ".join(map(source_name, source))
    return str(source) if isinstance(source, str | os.PathLike) else "The table"


def column_names(path: str | Path, known: Iterable[str] = ("fold",)) -> list[str]:
    """The header of a CSV file, picked out by the names that it is `known` to have."""
    return [name.strip() for name in find_layout(Path(path), Wanted((), list(known))).header if name.strip()]


def _read_path(source: Any, wanted: Wanted, size: int) -> Iterator[Piece]:
    path, sheet = user_path(source), None
    if not path.exists() and (parts := str(path).rpartition("#"))[0].lower().endswith(WORKBOOKS):
        path, sheet = Path(parts[0]), parts[2]
    if not path.exists():
        nearby = sorted(each.name for each in path.parent.iterdir()) if path.parent.is_dir() else []
        raise UserError(f"{path} does not exist. {suggest(path.name, nearby) if nearby else 'Check the path.'}")
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _read_dataset(_datasets().load_from_disk(str(path)), str(path), wanted, size)
    if not path.is_file():
        raise UserError(f"{path} is a folder or a pipe. Name a file, or a folder that datasets saved.")
    if kind in UNREAD:
        raise UserError(f"{path}: {kind} files are not read. Use CSV, TSV, JSON Lines, Parquet or .xlsx.")
    if kind in WORKBOOKS:
        return read_workbook(path, sheet, wanted, size)
    if kind in (".parquet", ".pq"):
        return _read_parquet(path, wanted, size)
    return (read_json if kind in (".jsonl", ".ndjson", ".json") else read_delimited)(path, wanted, size)


def _read_frame(frame: pd.DataFrame, wanted: Wanted, size: int) -> Iterator[Piece]:
    if any(name in wanted.columns and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    header = [str(name) for name in frame.columns]
    places = wanted.locate("The DataFrame", header)
    for start in range(0, max(len(frame), 1), size):
        part = frame if len(frame) <= size else frame.iloc[start : start + size]
        piece = Piece("The DataFrame", header, {}, start + np.arange(len(part)), "position", len(frame))
        for name, place in places.items():
            cells = part[frame.columns[place]]
            try:
                piece.columns[name] = _plain(pa.array(cells.array, from_pandas=True))
            except (pa.ArrowException, UnicodeError, OverflowError):  # Mixed kinds, or something to report by row.
                piece.add_cells(name, cells.tolist())
        yield piece


def _read_parquet(path: Path, wanted: Wanted, size: int) -> Iterator[Piece]:
    from pyarrow import parquet

    try:
        # A buffer, in place of whole row groups, keeps memory constant.
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            header = file.schema_arrow.names
            places = wanted.locate(str(path), header)
            batches = file.iter_batches(size, columns=[header[place] for place in places.values()], use_threads=False)
            for piece in _pieces_of_batches(str(path), header, places, batches, file.metadata.num_rows):
                yield piece
                pa.default_memory_pool().release_unused()
    except pa.ArrowInvalid:
        raise UserError(f"{path} is damaged or is not a Parquet file. Export it again.") from None


def _read_dataset(dataset: Any, table: str, wanted: Wanted, size: int) -> Iterator[Piece]:
    if isinstance(dataset, dict):
        raise UserError(f"{table} has several splits. Give one of them: {', '.join(dataset)}.")
    header = dataset.column_names or list(next(iter(dataset), ()))
    places = wanted.locate(table, header)
    batches = dataset.with_format("arrow").iter(size)
    return _pieces_of_batches(table, header, places, batches, getattr(dataset, "num_rows", 0))


def _pieces_of_batches(
    table: str, header: list[str], places: dict[str, int], batches: Iterable[Any], total: int
) -> Iterator[Piece]:
    start = 0
    for batch in batches:
        columns = {name: _plain(batch.column(header[place])) for name, place in places.items()}
        yield Piece(table, header, columns, start + np.arange(len(batch)), "position", total)
        start += len(batch)


def _plain(column: Any) -> Any:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _datasets() -> Any:
    try:
        import datasets
    except ImportError:
        raise UserError("Reading this data set needs the datasets library: pip install datasets") from None
    return datasets


def _hub_dataset(source: str) -> Any:
    name, *rest = source.removeprefix("hf://").split(":")
    if len(rest) not in (1, 2):
        raise UserError(f"{source}: name a data set as hf://name:split or hf://name:config:split.")
    try:
        return _datasets().load_dataset(name, *rest[:-1], split=rest[-1])
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"{source} cannot be loaded: {error}") from None
