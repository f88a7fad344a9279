"""Recognising, naming and locking a run's folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from finetune.errors import UserError
from finetune.runs.files import read_json, with_keys, writing

FORMAT = 1

ENDED_EARLY = "ended-early.txt"
"""In a trial that its sweep pruned, or that failed."""

FINAL = "full-0"
"""A blend's or a stack's model that was fitted on every fold. It combines each member's own prediction of new text."""

_MANIFEST_KEYS = ("kind", "identity", "models", "sources", "made_from")


def fold_of(model: str) -> int:
    """The fold that a model is scored on, or -1 for one that was fitted on all rows."""
    return int(model.removeprefix("fold-")) if model.startswith("fold-") else -1


@contextmanager
def lock(folder: Path, name: str, *, wait: bool) -> Iterator[None]:
    held = FileLock(folder / ".locks" / name, blocking=wait)
    with writing(folder):
        (folder / ".locks").mkdir(parents=True, exist_ok=True)
        try:
            held.acquire()
        except Timeout:
            raise UserError(
                f"Another process is working on {name} of {shown(folder)}. Wait for it, or choose other folds with "
                "cv.only."
            ) from None
    try:
        yield
    finally:
        held.release()


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / "run.json")
    if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
        raise UserError(f"{shown(folder)}/run.json was not written by finetune. Rename it, or choose another folder.")
    if manifest["format"] > FORMAT:
        raise UserError(
            f"{shown(folder)} is in run format {manifest['format']}, and this version of finetune reads format "
            f"{FORMAT}. Upgrade finetune."
        )
    return with_keys(manifest, _MANIFEST_KEYS, folder / "run.json")


def is_run(path: Path) -> bool:
    # Path.is_file raises in a folder that may not be read, such as lost+found.
    return any(os.path.isfile(path / name) for name in ("run.json", "oof.csv"))  # noqa: PTH113


def shown(path: Path) -> str:
    """A path as the user would type it here."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def why_not_a_run(path: Path, typed: str) -> str:
    if path.is_file():
        return f"{typed} is a file. A run is a folder that holds run.json or oof.csv."
    if not path.is_dir():
        beside = [shown(each) for each in path.parent.glob("*") if is_run(each)]
        nearest = get_close_matches(shown(path), beside, n=1)
        return f"There is no run at {typed}. " + (f'Did you mean "{nearest[0]}"?' if nearest else "Check the path.")
    if inside := sorted(shown(each) for each in path.iterdir() if is_run(each)):
        return (
            f'{typed} is not a run, but it holds some. Name one, such as "{inside[0]}", or, for a blend, a stack or a '
            f'report, all with "{typed.rstrip("/")}/*".'
        )
    if whole := next((each for each in path.parents[:2] if is_run(each)), None):
        return f'{typed} is only a part of a run. Name the whole: "{shown(whole)}".'
    return f"{typed} is not a run: it holds neither run.json nor oof.csv."
