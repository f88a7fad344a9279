"""Tables whose columns have types: DataFrames, Parquet files and `datasets` data sets."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from finetune.errors import UserError
from finetune.tables.cells import Piece, with_inner_fields
from finetune.tables.header import Wanted
from finetune.tables.textfile import TableFile

# A column's name, then the names of the fields inside it.
Field = tuple[str, ...]


def read_frame(frame: pd.DataFrame, wanted: Wanted, size: int) -> Iterator[Piece]:
    if any(name in wanted.columns and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    header = [str(name) for name in frame.columns]
    if inner := [name for name in wanted.columns if name not in header and name.partition(".")[0] in header]:
        frame = _with_inner_columns(frame, inner, wanted.depth)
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


def _with_inner_columns(frame: pd.DataFrame, names: list[str], depth: int) -> pd.DataFrame:
    """Columns such as labels.label, from columns of dictionaries."""
    for name in names:
        outer = name.partition(".")[0]
        records = [with_inner_fields({outer: cell}, depth) for cell in frame[outer]]
        if any(name in record for record in records):
            frame = frame.assign(**{name: pd.Series([each.get(name) for each in records], frame.index, object)})
    return frame


def read_parquet(file: TableFile, wanted: Wanted, size: int) -> Iterator[Piece]:
    from pyarrow import parquet

    try:
        # A buffer, in place of whole row groups, keeps memory constant.
        with _seekable(file) as source, parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False) as table:
            fields = _locate(str(file), table.schema_arrow, wanted)
            batches = table.iter_batches(size, columns=list(map(".".join, fields.values())), use_threads=False)
            for piece in _pieces(str(file), table.schema_arrow, fields, batches, table.metadata.num_rows):
                yield piece
                pa.default_memory_pool().release_unused()
    except pa.ArrowInvalid:
        raise UserError(f"{file} is damaged or is not a Parquet file. Export it again.") from None


@contextmanager
def _seekable(file: TableFile) -> Iterator[Any]:
    """Parquet is read out of order, and every step back in a zip would unpack it again."""
    if file.member is None:
        yield file.path
        return
    with file.open() as packed, TemporaryFile() as copy:
        shutil.copyfileobj(packed, copy)
        yield copy


def read_dataset(dataset: Any, table: str, wanted: Wanted, size: int) -> Iterator[Piece]:
    if isinstance(dataset, dict):
        raise UserError(f"{table} has several splits. Give one of them: {', '.join(dataset)}.")
    dataset = dataset.with_format("arrow")
    # A streamed data set may know its columns only from its rows.
    schema = dataset.features.arrow_schema if dataset.features else next(iter(dataset), pa.table({})).schema
    return _pieces(table, schema, _locate(table, schema, wanted), dataset.iter(size), getattr(dataset, "num_rows", 0))


def class_names(schema: pa.Schema, field: Field) -> list[str] | None:
    """The names behind the codes of a `ClassLabel`, which `datasets` keeps in the schema, also in a Parquet file."""
    with suppress(KeyError, TypeError, ValueError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for name in field:
            feature = feature[name]
        if feature["_type"] == "ClassLabel":
            return [str(name) for name in feature["names"]]
    return None


def _locate(table: str, schema: pa.Schema, wanted: Wanted) -> dict[str, Field]:
    def within(fields: Iterable[pa.Field], outer: Field) -> Iterator[Field]:
        for each in fields:
            yield (*outer, each.name)
            if pa.types.is_struct(each.type):
                yield from within(each.type, (*outer, each.name))

    fields = [each for each in within(schema, ()) if len(each) == 1 or ".".join(each) not in schema.names]
    return {name: fields[place] for name, place in wanted.locate(table, list(map(".".join, fields))).items()}


def _pieces(
    table: str, schema: pa.Schema, fields: dict[str, Field], batches: Iterable[Any], total: int
) -> Iterator[Piece]:
    classes = {name: names for name, field in fields.items() if (names := class_names(schema, field))}
    start = 0
    for batch in batches:
        columns = {}
        for name, (outer, *inner) in fields.items():
            columns[name] = _plain(pc.struct_field(batch.column(outer), inner) if inner else batch.column(outer))
        yield Piece(table, schema.names, columns, start + np.arange(len(batch)), "position", total, classes)
        start += len(batch)


def _plain(column: Any) -> Any:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
