"""The rows that a new run learns from, with their folds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.config.roles import FOLD_IS_TAKEN
from finetune.data.folds import assign_folds
from finetune.data.rows import load_rows
from finetune.errors import UserError
from finetune.runs.matching import first_other_text, unique_ids
from finetune.runs.run import Run


def prepare_rows(
    data: Data,
    cv: CrossValidation,
    *,
    extra: Sequence[str] = (),
    numeric: Sequence[str] = (),
    training_only: Sequence[str] = (),
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The training rows with a `fold` column, and the test rows. The sequences name further columns to read."""
    if "fold" in (cv.group, *extra, *numeric, *training_only):
        raise UserError(FOLD_IS_TAKEN)
    further = list(dict.fromkeys(name for name in (cv.group, cv.column, *extra, *training_only) if name))
    rows = load_rows(data.train, data, labels="required", extra=further, numeric=numeric)
    test = None if data.test is None else load_rows(data.test, data, labels="optional", extra=extra, numeric=numeric)
    imported = _import_folds(Run(cv.from_run), rows, data) if cv.from_run else None
    return rows.assign(fold=assign_folds(rows, data, cv, imported)), test


def _import_folds(run: Run, rows: pd.DataFrame, data: Data) -> np.ndarray:
    theirs, ids = run.rows, rows[data.id_column]
    their_ids = unique_ids(theirs, run.data.id_column, f"cv.from_run: {run}")
    if (theirs["fold"] < 0).all():
        raise UserError(f"cv.from_run: {run} has no folds. Name a run that was made with cv.folds of 2 or more.")
    where = their_ids.get_indexer(pd.Index(ids))
    if (missing := where < 0).any():
        raise UserError(
            f'cv.from_run: {run} has no fold for {missing.sum():,} of the rows, such as id "{ids[missing].iloc[0]}". '
            "Use the same data and data.id, or give the folds in a column with cv.column (-1 is always trained on)."
        )
    if data.id is None and (row := first_other_text(rows, theirs.take(where), data.text_columns)) is not None:
        raise UserError(
            f"cv.from_run: without data.id rows are matched by number, and row {row} (from 0) has another text in "
            f"{run}. Set data.id in both runs, or keep the rows in the same order."
        )
    return theirs["fold"].to_numpy()[where]
