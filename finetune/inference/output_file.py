"""A file of predictions, and the note beside it that says so.

A table of labels can have the very columns that predictions have, so only a note of what was written tells them apart.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from finetune.errors import UserError, is_path
from finetune.runs.files import atomic_file, file_fingerprint, is_run, read_json, write_json

NOTES = ".finetune-outputs"

_RUN_FILES = ("oof.csv", "submission.csv", "rows.parquet", "test.parquet")


class OutputFile:
    def __init__(self, path: Path) -> None:
        self.path, self.note = path, path.parent / NOTES / f"{path.name}.json"

    def origin(self) -> dict[str, Any] | None:
        """What the file was made from. None unless it is, byte for byte, one that `replacing` wrote."""
        return next(iter(self._entry().values()), None)

    def check(self, sources: Iterable[Any] = ()) -> None:
        """Refuse to replace a file of a run, one of `sources`, or anything else but earlier predictions."""
        path, folder = self.path, self.path.parent
        # A working folder with an oof.csv in it is not yet another program's run.
        in_run = (folder / "run.json").exists() or (is_run(folder) and not folder.samefile("."))
        if path.name in _RUN_FILES and in_run:
            raise UserError(f"output={path} is part of a run, which must not change. Choose another name or folder.")
        if not path.is_file() or not path.stat().st_size:
            return
        for source in sources:
            if isinstance(source, str | PathLike) and is_path(str(source)) and path.samefile(source):
                raise UserError(f"output={path} would overwrite the table {source}. Choose another output.")
        if self.origin() is None:
            raise UserError(
                f"output={path} would overwrite a file that finetune did not write there, or that has been edited "
                "since. Choose another output, or delete that file."
            )

    @contextmanager
    def replacing(self, origin: dict[str, Any]) -> Iterator[Path]:
        """Yields a temporary path that becomes the file if the block succeeds."""
        with atomic_file(self.path) as temporary:
            yield temporary
            self.check()  # Hours may have passed.
            # The note covers the old file too, in case a kill comes before the new one is in place.
            write_json(self.note, self._entry() | {file_fingerprint(temporary): origin})

    def _entry(self) -> dict[str, dict[str, Any]]:
        if not (self.path.is_file() and self.note.is_file()):
            return {}
        # The file is read first: a writer notes a file before it puts it in place.
        fingerprint = file_fingerprint(self.path)
        return {key: origin for key, origin in read_json(self.note).items() if key == fingerprint}
