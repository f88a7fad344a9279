"""How far a prediction has come through its input, whose rows have not been counted."""

import gzip
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.console import Progress
from finetune.launcher import is_main_process

_SAMPLE_BYTES = 1 << 20
_QUIET_SECONDS = 2


class Pace:
    """Files count by their size, and a table in memory by its rows. Use `progress` as a context around the work."""

    def __init__(self, sources: Sequence[Any]) -> None:
        sizes = list(map(size_of, sources))
        self._total = sum(sizes)
        rows = estimated_rows(sources[sizes.index(max(sizes))])
        self._row_size = max(sizes) / rows if rows else 0.0
        self._settled: list[int] = []
        self._began, self._rows_at_start, self.rows = time.monotonic(), 0, 0
        self.progress = Progress("Scoring", max(self._total, 1), speak=is_main_process())

    def advance(self, rows: int) -> None:
        self.rows += rows
        if time.monotonic() - self._began >= _QUIET_SECONDS:
            done = sum(self._settled) + (self.rows - self._rows_at_start) * self._row_size
            place = "" if self._row_size or self._settled else "size unknown"
            self.progress.update(int(min(done, 0.99 * self._total)), f"{self.rows:,} rows", place)

    def settle(self, size: int, *, ours: bool) -> None:
        """A file has been read to its end, here or by another process. Its true size replaces the estimate."""
        self._settled.append(size)
        if ours:
            self._rows_at_start = self.rows


def size_of(source: Any) -> int:
    if isinstance(source, str | Path):
        with suppress(OSError):
            return Path(source).stat().st_size
        return 0
    return len(source) if hasattr(source, "__len__") else 0


def estimated_rows(source: Any) -> float:
    """Exact for Parquet and for a table in memory, scaled up from the start of a text file, and otherwise 0."""
    if not isinstance(source, str | Path):
        return size_of(source)
    path = Path(source)
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    with suppress(Exception), path.open("rb") as raw:  # The reader says what is wrong with a file.
        if kind in (".parquet", ".pq"):
            from pyarrow import parquet

            return parquet.read_metadata(raw).num_rows
        if kind in (".csv", ".tsv", ".txt", ".jsonl", ".ndjson"):
            packed = path.suffix.lower() == ".gz"
            start = gzip.GzipFile(fileobj=raw).read(8 * _SAMPLE_BYTES) if packed else raw.read(_SAMPLE_BYTES)
            unquoted = start.split(b'"')[::2] if kind == ".csv" else [start]
            return sum(each.count(b"\n") for each in unquoted) * path.stat().st_size / raw.tell()
    return 0
