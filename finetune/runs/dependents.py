"""Whose weights a run predicts through. Such a run is told, so that a sweep does not drop them."""

import os
from contextlib import suppress

from finetune.errors import UserError
from finetune.runs.files import digest, read_json, write_json
from finetune.runs.run import Run

_NOTES = ".needed-by"


def needed_runs(run: Run) -> list[Run]:
    """`run`, then every run that its predictions come from, once each."""
    below = (each for place in run.needs() for each in needed_runs(run.source(*place)))
    return list({each.path.resolve(): each for each in (run, *below)}.values())


def note_needs(run: Run) -> None:
    for place in run.needs():
        with suppress(UserError):  # Nothing is dropped from a folder that cannot be written.
            if (source := run.source(*place)).kind == "train":
                path = os.path.relpath(run.path.resolve(), source.path.resolve())
                if not (note := source.path / _NOTES / f"{digest(path)}.json").exists():
                    write_json(note, path)


def needed_by(run: Run) -> Run | None:
    """A run that is still there, and could not predict without this one's weights."""
    for note in sorted((run.path / _NOTES).glob("*.json")):
        with suppress(UserError):  # It has been deleted since.
            other = Run((run.path.resolve() / read_json(note)).resolve())
            if any(other.source(*place).path == run.path.resolve() for place in other.needs()):
                return other
    return None
