"""Reading oof.csv and submission.csv, ours or another program's, and lining tables up by id."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.tables.cells import first
from finetune.tables.copies import text_keys
from finetune.tables.rows import load_rows
from finetune.tables.sources import column_names
from finetune.tables.writers import restore
from finetune.tasks import Task

_ID = re.compile(r"(^|[\W_])id$", re.IGNORECASE)
_LAYOUT = 'It needs an id column, "fold", and for each target the label and "pred_<target>".'

_LABEL_TOLERANCE = 1e-3
"""As a share of a target's standard deviation: other programs round their labels."""


def foreign_columns(path: Path) -> tuple[str, list[str]]:
    """The id column and the targets of another program's oof.csv."""
    names = column_names(path)
    targets = [name for name in names if f"pred_{name}" in names]
    taken = {"fold", *targets, *Task(targets).oof_columns}
    others = [name for name in names if name not in taken and not name.startswith("Unnamed: ")]
    if not targets or not others or "fold" not in names:
        raise UserError(f"{path} has the columns {', '.join(names)}. {_LAYOUT}")
    return next((name for name in others if _ID.search(name)), others[0]), targets


def read_oof(path: Path, data: Data, task: Task) -> pd.DataFrame:
    # With named classes, a target's label and its predicted class are text.
    as_text = [*task.targets, *(f"pred_{name}" for name in task.targets)] if data.classes else []
    numeric = ["fold", *(() if as_text else task.targets), *task.oof_columns]
    oof = load_rows(path, Data(id=data.id_column), labels="none", numeric=numeric, extra=as_text)
    folds = oof["fold"].to_numpy()
    if (bad := ~(folds >= -1) | (folds != np.round(folds))).any():
        row = oof[data.id_column].iloc[bad.argmax()]
        raise UserError(f'{path}, id "{row}": "fold" must be a whole number, -1 or more. Correct it.')
    return oof.astype({"fold": int}).assign(**{name: restore(oof[name]) for name in as_text})


def read_submission(path: Path, data: Data, task: Task) -> pd.DataFrame:
    # Another program may call the id one thing in oof.csv and another here.
    others = [name for name in column_names(path, task.outputs) if name not in task.outputs]
    id_column = others[0] if len(others) == 1 else data.id_column
    frame = load_rows(path, Data(id=id_column), labels="none", numeric=task.outputs)
    return pd.DataFrame({data.id_column: frame[id_column], **task.columns(frame[task.outputs].to_numpy(float))})


def places_of(ids: Any, frame: pd.DataFrame, id_column: str, name: str) -> np.ndarray:
    """The row of `frame`, which is called `name`, that has each of `ids`, or -1."""
    if not (theirs := pd.Index(frame[id_column])).is_unique:
        raise UserError(f'{name} has the id "{theirs[theirs.duplicated()][0]}" twice. Keep one row for each id.')
    return np.arange(len(ids)) if theirs.equals(pd.Index(ids)) else theirs.get_indexer(pd.Index(ids))


def aligned(frame: pd.DataFrame, id_column: str, ids: pd.Index, name: str, other: str) -> pd.DataFrame:
    """`frame` in the order of `ids`, which are those of `other`. They must be the same ids."""
    places = places_of(ids, frame, id_column, name)
    if len(frame) != len(ids) or (places < 0).any():
        lacking, surplus = ids[places < 0], pd.Index(frame[id_column]).difference(ids)
        found, verb = (lacking, "lacks") if len(lacking) else (surplus, "adds")
        raise UserError(
            f'{name} has other ids than {other}: it {verb} {len(found):,}, such as "{found[0]}". '
            "Leave it out, or make it again from the same file with the same data.id."
        )
    return frame.take(places).reset_index(drop=True)


def looked_up(frame: pd.DataFrame, id_column: str, ids: pd.Index, name: str) -> pd.DataFrame:
    """The rows of `frame` that have `ids`, in their order. It may hold others too."""
    places = places_of(ids, frame, id_column, name)
    if len(lacking := ids[places < 0]):
        raise UserError(f'{name} lacks {len(lacking):,} of the runs\' ids, such as "{lacking[0]}". Add those rows.')
    return frame.take(places).reset_index(drop=True)


def other_labels(theirs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """[rows, targets]: where two tables' labels differ by more than rounding."""
    tolerance = _LABEL_TOLERANCE * np.ma.masked_invalid(truth).std(0).filled(0)
    return ~np.isclose(theirs, truth, rtol=1e-7, atol=tolerance, equal_nan=True)


def first_other_text(ours: pd.DataFrame, theirs: pd.DataFrame, columns: Sequence[str]) -> int | None:
    """The first row at which two tables that are lined up differ, in those of `columns` that both have.

    Row numbers match even between different files, so without ids the texts have to show that rows are the same.
    """
    texts = Data(text=[name for name in columns if name in ours and name in theirs])
    return first(text_keys(ours, texts) != text_keys(theirs, texts)) if texts.text else None
