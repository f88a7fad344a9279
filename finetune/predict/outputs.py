"""Writing predictions a chunk at a time, and never over something that is needed."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from finetune.config.data import Data, listed
from finetune.data.header import Wanted
from finetune.data.table import read_pieces
from finetune.data.write import write_csv
from finetune.errors import UserError
from finetune.runs.places import is_run

Writer = Callable[[Iterable[pd.DataFrame], Path], None]

_RUN_FILES = ("oof.csv", "submission.csv", "rows.parquet", "test.parquet")


def writer_for(path: Path) -> Writer:
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise UserError(f"output={path} must end in {', '.join(_WRITERS)}. Rename it.")
    return writer


def check_output(output: Path, data: Data, sources: list[Any]) -> None:
    """Refuse a file of a run, one of `sources`, and any other table that has the texts, which predictions never do."""
    # A working folder with an oof.csv in it is not yet another program's run.
    in_run = (output.parent / "run.json").exists() or (is_run(output.parent) and not output.parent.samefile("."))
    if output.name in _RUN_FILES and in_run:
        raise UserError(f"output={output} is part of a run, which must not change. Choose another name or folder.")
    if not output.is_file() or not output.stat().st_size:
        return
    for source in (each for entry in sources for each in listed(entry)):
        if isinstance(source, str | PathLike) and Path(source).exists() and output.samefile(source):
            raise UserError(f"output={output} would overwrite the table {source}. Choose another output.")
    try:
        pieces = list(islice(read_pieces(output, Wanted((), data.text_columns), 1), 1))
    except UserError:  # Such as a training file in another encoding.
        raise UserError(f"output={output} would overwrite a file that holds no predictions. Choose another.") from None
    if texts := [name for piece in pieces for name in piece.columns if name != data.id]:
        raise UserError(f'output={output} would overwrite a table with the texts "{texts[0]}". Choose another output.')


def _csv(frames: Iterable[pd.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for index, frame in enumerate(frames):
            write_csv(frame, file, header=index == 0)


def _json_lines(frames: Iterable[pd.DataFrame], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for frame in frames:  # pandas' own writer rounds.
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in frame.to_dict("records"))


def _parquet(frames: Iterable[pd.DataFrame], path: Path) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    with ExitStack() as stack:
        file = None
        for frame in frames:
            table = pa.Table.from_pandas(frame, preserve_index=False)
            file = file or stack.enter_context(parquet.ParquetWriter(path, table.schema))
            file.write_table(table)


_WRITERS: dict[str, Writer] = {".csv": _csv, ".jsonl": _json_lines, ".parquet": _parquet}
