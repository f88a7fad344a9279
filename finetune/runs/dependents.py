"""Whose weights a run is built on. Such a run is left a note, so that a sweep does not drop them.

A run that was moved cannot be told from one that was deleted, so a note holds until the user removes it.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from finetune.config.data import listed
from finetune.errors import UserError
from finetune.runs.files import digest, is_run, read_json, shown, write_json
from finetune.runs.run import Run

_NOTES = ".needed-by"


def needed_runs(run: Run) -> list[Run]:
    """`run`, then every run that its predictions come from, once each."""
    below = (each for place in run.needs() for each in needed_runs(run.source(*place)))
    return list({each.path.resolve(): each for each in (run, *below)}.values())


def note_needs(run: Run) -> None:
    """Call it before the run does any work, since it needs those weights to resume too."""
    for folder in _built_on(run):
        path = os.path.relpath(run.path.resolve(), folder)
        with suppress(UserError):  # Nothing is dropped from a folder that cannot be written.
            if Run(folder).kind == "train" and not (note := folder / _NOTES / f"{digest(path)}.json").exists():
                write_json(note, path)


def _built_on(run: Run) -> Iterator[Path]:
    """The folders of the runs whose weights it loads, to predict or to train."""
    sources = run.manifest["sources"]
    if run.combined:  # A fold's model, which teaches and predicts by name, may use members that the final one does not.
        places = {place for name in run.model_names if (run.path / name).exists() for place in run.needs(name)}
    else:
        places = {(role, index) for role, records in sources.items() for index in range(len(records))}
        if run.traits.through is None:
            for backbone in listed(run.config.get("model", {}).get("backbone")):
                # A backbone such as runs/base/fold-0/backbone lies two folders down in its run.
                yield from filter(is_run, Path(backbone).resolve().parents[1:2])
    for role, index in places:
        if path := sources[role][index]["path"]:
            yield (run.path.resolve() / path).resolve()


def why_needed(run: Run) -> str | None:
    """The reason to keep a run's weights, if another run was built on them."""
    notes, paths = run.path / _NOTES, []
    for note in sorted(notes.glob("*.json")):
        with suppress(UserError):  # A note that cannot be read still counts.
            paths.append((run.path.resolve() / read_json(note)).resolve())
    if present := next(filter(is_run, paths), None):
        return f"{shown(present)} is built on them."
    if not any(notes.glob("*.json")):
        return None
    names = " and ".join(map(shown, paths)) or "another run"
    return f"{names} needed them, and may have been moved. If that is gone for good, delete {shown(notes)}."
