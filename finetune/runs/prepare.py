"""The rows that a new run learns from, with their folds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.data.folds import assign_folds
from finetune.data.rows import load_rows, text_keys
from finetune.errors import UserError
from finetune.runs.run import Run


def prepare_rows(
    data: Data, cv: CrossValidation, *, extra: Sequence[str] = (), numeric: Sequence[str] = ()
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The training rows with a `fold` column, and the test rows. Only the training table needs `extra`."""
    if "fold" in (cv.group, *extra, *numeric):
        raise UserError('A run keeps its folds in a column "fold". Rename yours, or use it as cv.column only.')
    extra = list(dict.fromkeys(name for name in (cv.group, cv.column, *extra) if name))
    rows = load_rows(data.train, data, labels="required", extra=extra, numeric=numeric)
    test = None if data.test is None else load_rows(data.test, data, labels="optional", numeric=numeric)
    imported = _import_folds(Run(cv.from_run), rows, data) if cv.from_run else None
    return rows.assign(fold=assign_folds(rows, data, cv, imported)), test


def _import_folds(run: Run, rows: pd.DataFrame, data: Data) -> np.ndarray:
    theirs, ids = run.rows, rows[data.id_column]
    their_ids = pd.Index(theirs[run.data.id_column])
    if not their_ids.is_unique:
        raise UserError(f'cv.from_run: {run} has the id "{their_ids[their_ids.duplicated()][0]}" twice. Remove one.')
    if (theirs["fold"] < 0).all():
        raise UserError(f"cv.from_run: {run} has no folds. Name a run that was made with cv.folds of 2 or more.")
    where = their_ids.get_indexer(pd.Index(ids))
    if (missing := where < 0).any():
        raise UserError(
            f'cv.from_run: {run} has no fold for {missing.sum():,} of the rows, such as id "{ids[missing].iloc[0]}". '
            "Use the same data and data.id, or give the folds in a column with cv.column (-1 is always trained on)."
        )
    # Row numbers match even between different files, so the texts have to show that these are the same rows.
    if data.id is None and (shared := [name for name in data.text_columns if name in theirs]):
        texts = Data(text=shared)
        if (differs := text_keys(rows, texts) != text_keys(theirs, texts)[where]).any():
            raise UserError(
                f"cv.from_run: without data.id rows are matched by number, and row {differs.argmax()} (from 0) has "
                f"another text in {run}. Set data.id in both runs, or keep the rows in the same order."
            )
    return theirs["fold"].to_numpy()[where]
