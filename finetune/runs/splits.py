"""The rows that a new run learns from, and each model's share of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.config.rules import FOLD_IS_TAKEN
from finetune.console import say
from finetune.errors import UserError
from finetune.runs.files import fold_of
from finetune.runs.identity import model_names
from finetune.runs.inheritance import Predecessor
from finetune.runs.oof import first_other_text, places_of
from finetune.runs.run import Run
from finetune.tables.added_folds import UNPLACED, deal_out, folds_of_added_pairs, folds_of_kin
from finetune.tables.categories import with_categories
from finetune.tables.copies import Prints, text_keys
from finetune.tables.folds import assign_folds, parted_copies, unit_codes
from finetune.tables.pairs import each_text
from finetune.tables.rows import load_rows
from finetune.tasks import FIRST_WINS, TASKS, Comparisons


@dataclass
class Split:
    """One model's rows."""

    name: str
    seed: tuple[int, int, int]  # The run's seed, whether this is a full fit, and the model's number.
    train: np.ndarray
    validation: np.ndarray
    fitted: np.ndarray  # Text keys of every row that shaped this model or its ancestors.


class Inheritance(Protocol):
    def fitted_keys(self, name: str) -> np.ndarray:
        """The keys of the rows behind what the model `name` learns from. Refuses rows that it is to be scored on."""


class Tables:
    """A new run's rows and task. This needs no torch, so mistakes in them are found at once.

    `data` comes back with the names of any classes and categories filled in.
    """

    def __init__(
        self, data: Data, cv: CrossValidation, metric: str, task: str = "regression", **columns: Sequence[str]
    ) -> None:
        self.cv, self.compares = cv, task == Comparisons.name
        self.data, self.rows, self.test = _read_rows(data, cv, task, **columns)
        if self.compares and not data.targets:
            self.rows = self.rows.assign(**{FIRST_WINS: 1.0})
        self.task = TASKS[task].of(self.rows, self.data)
        self.labels = self.task.labels(self.rows)
        self._check_labels(metric)
        self.weights = self.rows[data.weight].to_numpy(float) if data.weight else np.ones(len(self.rows))

        self.keys = text_keys(self.rows, data)
        # Under the first rules, only the very same texts are copies.
        self.prints = Prints.of(self.rows, data.text_columns) if data.rules > 1 else None
        self.copies = self.prints.copies() if self.prints else self.keys
        # What must not be on both sides of a fold: a row or, in comparisons, either of its texts.
        self.items = items_of(self.rows, data, compares=True) if self.compares else self.prints
        # In comparisons, [rows, 2]: equal for texts that are copies.
        self.texts = self.items.copies().reshape(2, -1).T if self.compares and self.items else None
        balanced = self.labels[:, np.argsort(self.task.outputs)]
        imported = self._import_folds(Run(cv.from_run), balanced) if cv.from_run else None
        self.folds = assign_folds(
            self.rows, data, cv, imported, self.copies if self.texts is None else self.texts, balanced
        )
        self.rows = self.rows.assign(fold=self.folds)

    def _import_folds(self, run: Run, labels: np.ndarray) -> np.ndarray:
        theirs, rows, data = run.rows, self.rows, self.data
        ids, known = rows[data.id_column], theirs["fold"].to_numpy()
        where = places_of(ids, theirs, run.data.id_column, f"cv.from_run: {run}")
        if (known < 0).all():
            raise UserError(f"cv.from_run: {run} has no folds. Name a run that was made with cv.folds of 2 or more.")
        old = where >= 0
        folds = np.where(old, known[where], UNPLACED)
        if not old.all() and not (folds >= 0).any():
            raise UserError(
                f"cv.from_run: {run} has no fold for {(~old).sum():,} of the rows, such as id "
                f'"{ids[~old].iloc[0]}", and scores none of the others. Include its rows, with the same data.id.'
            )
        row = first_other_text(rows[old], theirs.take(where[old]), data.text_columns) if data.id is None else None
        if row is not None:
            raise UserError(
                f"cv.from_run: without data.id rows are matched by number, and row {row} (from 0) has another text in "
                f"{run}. Set data.id in both runs, or keep the rows in the same order, with new ones at the end."
            )
        if old.all():
            return folds
        say(f"{old.sum():,} rows keep their folds from {run}, and {(~old).sum():,} are new.")
        return self._with_added_rows(folds, run, labels)

    def _with_added_rows(self, folds: np.ndarray, run: Run, labels: np.ndarray) -> np.ndarray:
        """New rows follow their groups, then their copies, and the rest are dealt out."""
        new, group = folds == UNPLACED, self.cv.group
        if not group and (theirs := run.config["cv"].get("group")):
            raise UserError(f"cv.from_run: {run} keeps groups whole, so new rows need theirs. Add cv.group={theirs}.")

        def earlier(columns: list[str]) -> pd.DataFrame:
            """The run's own rows where it has these columns, since its models have seen any that were dropped since."""
            return run.rows if set(columns) <= set(run.rows) else self.rows.assign(fold=folds)[~new]

        before = earlier(self.data.text_columns)
        copies, known = self.copies_in(before)
        units = copies if self.compares else copies[:, 0]
        if self.compares:
            folds[new] = folds_of_added_pairs(copies[new], known, before["fold"].to_numpy())
        else:
            folds[new] = folds_of_kin(units[new], known[:, 0], before["fold"].to_numpy())
        if group:
            before = earlier([group])
            both = pd.concat([self.rows[[self.data.id_column, group]], before[[group]]], ignore_index=True)
            units, known = np.split(unit_codes(both, self.data, group), [len(folds)])
            by_copies = folds_of_kin(units, units[folds != UNPLACED], folds[folds != UNPLACED])
            by_group = folds_of_kin(units, known, before["fold"].to_numpy())
            folds[new] = np.where(by_group == UNPLACED, by_copies, by_group)[new]
        return deal_out(self.rows, self.data, folds, units, labels)

    def _check_labels(self, metric: str) -> None:
        self.task.check(self.labels, metric)
        self.task.order_when_swapped(self.data.swap_targets)
        if self.test is not None and (labels := self.task.test_labels(self.test, self.rows)) is not None:
            try:
                self.task.check(labels, metric)
            except UserError as error:
                raise UserError(f"In data.test: {error}") from None

    def copies_in(self, other: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Names for the training rows and for those of `other`, [rows, texts] each, which are equal for copies."""
        if self.items is None:
            return self.keys[:, None], text_keys(other, self.data)[:, None]
        ours, theirs = self.items.copies_with(items_of(other, self.data, self.compares))
        texts = 2 if self.compares else 1
        return ours.reshape(texts, -1).T, theirs.reshape(texts, -1).T

    def split(
        self,
        seed: int,
        ancestors: Sequence[Inheritance],
        weightless: bool = False,
        selects: bool = False,
    ) -> list[Split]:
        """Rows of weight 0 are left out unless `weightless`. With `selects`, validation rows count as fitted."""
        labelled, splits = ~np.isnan(self.labels), []
        for name in model_names(self.rows, self.cv.full_fits):
            held_out = (self.folds == fold_of(name)) & (self.folds >= 0)
            barred = held_out if self.texts is None else np.isin(self.texts, self.texts[held_out]).any(1)
            train = np.flatnonzero(~barred & labelled.any(1) & ((self.weights > 0) | weightless))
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

    def remark(self) -> None:
        """Say what a user should know of the labels and the folds."""
        for line in self.task.remarks(self.rows, self.test):
            say(line)
        for name, values in self.data.categories.items():
            say(f'The feature "{name}" has {len(values):,} categories.')
        if self.compares and 0 < (scored := (self.folds >= 0).sum()) < len(self.folds):
            say(
                f"{scored:,} of the {len(self.folds):,} pairs are scored. The rest have texts in two folds, and teach "
                "only the other folds' models."
            )
        if not self.compares and (parted := parted_copies(self.copies, self.folds)):
            say(
                f"{parted:,} rows have a duplicate text in another fold, since groups or imported folds part them. "
                "That may flatter the CV score."
            )


def items_of(rows: pd.DataFrame, data: Data, compares: bool) -> Prints:
    return each_text(rows, data.text) if compares else Prints.of(rows, data.text_columns)


def _read_rows(
    data: Data,
    cv: CrossValidation,
    task: str,
    *,
    extra: Sequence[str] = (),
    numeric: Sequence[str] = (),
    training_only: Sequence[str] = (),
) -> tuple[Data, pd.DataFrame, pd.DataFrame | None]:
    """The training and test rows. The sequences name further columns to read."""
    if "fold" in (cv.group, cv.stratify, *extra, *numeric, *training_only):
        raise UserError(FOLD_IS_TAKEN)
    further = list(dict.fromkeys(name for name in (cv.group, cv.stratify, cv.column, *extra, *training_only) if name))
    if task == "classes" and len(data.targets) == 1 and data.classes is None:
        data = replace(data, classes=[])
    earlier = data.train if isinstance(data.train, Predecessor) else None
    read = earlier.rows if earlier else partial(load_rows, data.train, labels="required")
    data, rows = with_categories(data, lambda data: read(data, extra=further, numeric=numeric))
    if data.test is None:
        return data, rows, earlier.run.test_rows if earlier else None
    return data, rows, load_rows(data.test, data, labels="optional", extra=extra, numeric=numeric)
