"""The rows that a new run learns from, each model's share of them, and the guard against leaks from other runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.config.rules import FOLD_IS_TAKEN
from finetune.console import say
from finetune.errors import UserError
from finetune.runs.files import fold_of, is_run
from finetune.runs.identity import model_names
from finetune.runs.oof import first_other_text, places_of
from finetune.runs.run import Run
from finetune.tables.folds import assign_folds, parted_duplicates
from finetune.tables.rows import load_rows, text_keys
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
        self.rows, self.test = prepare_rows(data, cv, **columns)
        self.task = Task.of(self.rows, data.targets)
        self.task.check(self.rows, metric)
        self.labels, self.folds = self.task.labels(self.rows), self.rows["fold"].to_numpy()
        self.weights = self.rows[data.weight].to_numpy(float) if data.weight else np.ones(len(self.rows))
        self.keys = text_keys(self.rows, data)

    def split(
        self, seed: int, ancestors: Sequence["Ancestor"], usable: np.ndarray | None = None, selects: bool = False
    ) -> list[Split]:
        """Each model's rows. Only `usable` ones are trained on. With `selects`, validation rows shape a model too."""
        labelled, splits = ~np.isnan(self.labels), []
        for name in model_names(self.rows, self.cv.full_fits):
            held_out = (self.folds == fold_of(name)) & (self.folds >= 0)
            train = np.flatnonzero(~held_out & labelled.any(1) & (True if usable is None else usable))
            if not (counts := labelled[train].sum(0)).all():
                raise UserError(
                    f'{name} has no label of "{self.task.outputs[counts.argmin()]}" to learn from, or only with a '
                    "weight of 0. Label more rows, change the folds, or drop the target."
                )
            fitted = [self.keys if selects else self.keys[train], *(each.fitted_keys(name) for each in ancestors)]
            key = (seed, int(fold_of(name) < 0), int(name.partition("-")[2]))
            splits.append(Split(name, key, train, np.flatnonzero(held_out), np.unique(np.concatenate(fitted))))
        return splits

    def warn_of_parted_duplicates(self) -> None:
        if parted := parted_duplicates(self.rows, self.data, self.folds):
            say(
                f"{parted:,} rows have a duplicate text in another fold, since groups or imported folds part them. "
                "That may flatter the CV score."
            )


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


class Ancestor:
    """`setting` names it in messages. `rows` are the student's, with their folds.

    With `model`, that one model of the run stands behind all of the student's.
    """

    def __init__(self, run: Run, setting: str, rows: pd.DataFrame, data: Data, model: str | None = None) -> None:
        if model is None:
            run.require_weights()
        self.run, self._setting, self._rows, self._data, self._model = run, setting, rows, data, model
        self._keys = text_keys(rows, data)
        self._their_keys = self._in_their_terms()

    def _in_their_terms(self) -> list[np.ndarray]:
        """The student's rows as the other run would have keyed them, since it may read other text columns."""
        rows, data, theirs = self._rows, self._data, self.run.data
        if theirs.text_columns == data.text_columns:
            return [self._keys]
        if set(theirs.text_columns) <= set(rows):
            return [self._keys, text_keys(rows, theirs)]
        # Failing that, a row is theirs if it has the same id and one of the same texts.
        their_rows, keys = self.run.rows, self._keys.copy()
        where = places_of(rows[data.id_column], their_rows, theirs.id_column, f"{self.run}")
        ours, matched = rows[data.text_columns].to_numpy(), their_rows[theirs.text_columns].to_numpy()[where]
        same = (where >= 0) & (ours[:, :, None] == matched[:, None, :]).any((1, 2))
        keys[same] = text_keys(their_rows, theirs)[where[same]]
        return [self._keys, keys]

    def models_for(self, name: str) -> list[str]:
        """Fold k learns from fold k alone. A run without that fold, or a full fit, uses whatever predicts."""
        if self._model:
            return [self._model]
        return [name] if name in self.run.model_names else self.run.predicting_models

    def fitted_keys(self, name: str) -> np.ndarray:
        """What the student's model `name` inherits. Refuses if that includes rows that it is to be scored on."""
        fitted = np.concatenate([self.run.fitted_keys(each) for each in self.models_for(name)])
        seen = np.any([np.isin(keys, fitted) for keys in self._their_keys], axis=0)
        if (fold := fold_of(name)) >= 0:
            scored = self._rows["fold"].to_numpy() == fold
            # A text that groups or imported folds put on both sides is trained on anyway, and is reported as such.
            leaks = scored & np.any(
                [np.isin(keys, fitted) & ~np.isin(keys, keys[~scored]) for keys in self._their_keys], axis=0
            )
            if leaks.any():
                first = self._rows[self._data.id_column].to_numpy()[leaks][0]
                fix = f"Use its folds (cv.from_run={self.run}), and a run that kept its last checkpoints."
                if self._model:
                    fix = (
                        "Use that run's own backbone. In `finetune train`, "
                        f"model.init_from={self.run} then starts each fold from its own."
                    )
                raise UserError(
                    f"{self._setting}: the model of {self.run} for {name} was fitted on, or chosen by, {leaks.sum():,} "
                    f'of the rows that {name} is scored on, such as id "{first}". The CV score would be too good. {fix}'
                )
        return np.concatenate([fitted, self._keys[seen]])


def backbone_ancestor(backbone: str, rows: pd.DataFrame, data: Data) -> Ancestor | None:
    """The model that `backbone` belongs to, if that is a folder such as runs/base/fold-0/backbone."""
    folder = Path(backbone).resolve()
    if is_run(folder):
        raise UserError(f"model.backbone: {backbone} is a run. To train on from its weights, use model.init_from.")
    if folder.name == "backbone" and is_run(home := folder.parent.parent):
        run = Run(home)
        if run.kind == "train" and not run.exported and folder.parent.name in run.model_names:
            return Ancestor(run, "model.backbone", rows, data, folder.parent.name)
    return None
