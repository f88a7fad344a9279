"""Writing predictions a chunk at a time."""

import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from finetune.data.write import write_csv
from finetune.errors import UserError

Writer = Callable[[Iterable[pd.DataFrame], Path], None]


def writer_for(path: Path) -> Writer:
    if (writer := _WRITERS.get(path.suffix.lower())) is None:
        raise UserError(f"output={path} must end in {', '.join(_WRITERS)}. Rename it.")
    return writer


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
