"""The rows that a new run learns from, and each model's share of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.config.rules import FOLD_IS_TAKEN
from finetune.console import say
from finetune.errors import UserError
from finetune.runs.files import fold_of
from finetune.runs.identity import model_names
from finetune.runs.lineage import Ancestor, ExportedAncestor
from finetune.runs.oof import first_other_text, places_of
from finetune.runs.run import Run
from finetune.tables.copies import Prints, text_keys
from finetune.tables.folds import assign_folds, parted_copies
from finetune.tables.rows import load_rows
from finetune.tasks import Task


@dataclass
class Split:
    """One model's rows."""

    name: str
    seed: tuple[int, int, int]  # The run's seed, whether this is a full fit, and the model's number.
    train: np.ndarray
    validation: np.ndarray
    fitted: np.ndarray  # Text keys of every row that shaped this model or its ancestors.


class Tables:
    """A new run's rows and task. This needs no torch, so mistakes in them are found at once."""

    def __init__(self, data: Data, cv: CrossValidation, metric: str, **columns: Sequence[str]) -> None:
        self.data, self.cv = data, cv
        self.rows, self.test = _read_rows(data, cv, **columns)
        self.keys = text_keys(self.rows, data)
        # Under the first rules, only the very same texts are copies.
        self.prints = Prints.of(self.rows, data.text_columns) if cv.rules > 1 else None
        self.copies = self.prints.copies() if self.prints else self.keys
        imported = _import_folds(Run(cv.from_run), self.rows, data) if cv.from_run else None
        self.rows = self.rows.assign(fold=assign_folds(self.rows, data, cv, imported, self.copies))
        self.task = Task.of(self.rows, data.targets)
        self.task.check(self.rows, metric)
        if self.test is not None and (labels := self.task.test_labels(self.test, self.rows)) is not None:
            try:
                self.task.metric(metric).check_labels(labels, self.task.outputs)
            except UserError as error:
                raise UserError(f"In data.test: {error}") from None
        self.labels, self.folds = self.task.labels(self.rows), self.rows["fold"].to_numpy()
        self.weights = self.rows[data.weight].to_numpy(float) if data.weight else np.ones(len(self.rows))

    def copies_in(self, other: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """A name for each training row and each row of `other`, equal for copies."""
        if self.prints is None:
            return self.keys, text_keys(other, self.data)
        return self.prints.copies_with(Prints.of(other, self.data.text_columns))

    def split(
        self,
        seed: int,
        ancestors: Sequence[Ancestor | ExportedAncestor],
        weightless: bool = False,
        selects: bool = False,
    ) -> list[Split]:
        """Rows of weight 0 are left out unless `weightless`. With `selects`, validation rows count as fitted."""
        labelled, splits = ~np.isnan(self.labels), []
        for name in model_names(self.rows, self.cv.full_fits):
            held_out = (self.folds == fold_of(name)) & (self.folds >= 0)
            train = np.flatnonzero(~held_out & labelled.any(1) & ((self.weights > 0) | weightless))
            if not (counts := labelled[train].sum(0)).all():
                raise UserError(
                    f'{name} has no label of "{self.task.outputs[counts.argmin()]}" to learn from, or only with a '
                    "weight of 0. Label more rows, change the folds, or drop the target."
                )
            own = [self.keys, *([self.prints.keys] if self.prints else [])]
            fitted = [keys if selects else keys[train] for keys in own] + [each.fitted_keys(name) for each in ancestors]
            key = (seed, int(fold_of(name) < 0), int(name.partition("-")[2]))
            splits.append(Split(name, key, train, np.flatnonzero(held_out), np.unique(np.concatenate(fitted))))
        return splits

    def warn_of_parted_duplicates(self) -> None:
        if parted := parted_copies(self.copies, self.folds):
            say(
                f"{parted:,} rows have a duplicate text in another fold, since groups or imported folds part them. "
                "That may flatter the CV score."
            )


def _read_rows(
    data: Data,
    cv: CrossValidation,
    *,
    extra: Sequence[str] = (),
    numeric: Sequence[str] = (),
    training_only: Sequence[str] = (),
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The training and test rows. The sequences name further columns to read."""
    if "fold" in (cv.group, *extra, *numeric, *training_only):
        raise UserError(FOLD_IS_TAKEN)
    further = list(dict.fromkeys(name for name in (cv.group, cv.column, *extra, *training_only) if name))
    rows = load_rows(data.train, data, labels="required", extra=further, numeric=numeric)
    test = None if data.test is None else load_rows(data.test, data, labels="optional", extra=extra, numeric=numeric)
    return rows, test


def _import_folds(run: Run, rows: pd.DataFrame, data: Data) -> np.ndarray:
    theirs, ids = run.rows, rows[data.id_column]
    where = places_of(ids, theirs, run.data.id_column, f"cv.from_run: {run}")
    if (theirs["fold"] < 0).all():
        raise UserError(f"cv.from_run: {run} has no folds. Name a run that was made with cv.folds of 2 or more.")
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
