"""Folds for rows that have been added to a table, whose earlier rows keep theirs."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.errors import UserError
from finetune.tables.folds import assign_folds
from finetune.tables.pairs import linked

UNPLACED = -2


def folds_of_kin(names: np.ndarray, known: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """For each of `names`, the fold of the `known` row of that name, or UNPLACED. Of several, the lowest."""
    return pd.Series(folds).groupby(known).min().reindex(names, fill_value=UNPLACED).to_numpy(copy=True)


def folds_of_added_pairs(texts: np.ndarray, known: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """texts: [new pairs, 2] and known: [earlier pairs, 2], equal for copies. `folds` are those of `known`.

    A pair joins the fold of the texts that it is linked to. Between two folds it gets -1, and is never scored.
    """
    homes = pd.Series(folds.repeat(2)).groupby(known.ravel()).max()
    ends = homes.reindex(texts.ravel()).to_numpy(float).reshape(-1, 2)
    chains = pd.Series(ends.ravel()).groupby(linked(texts).repeat(2))
    low, high = (chains.transform(each).fillna(UNPLACED).to_numpy()[::2] for each in ("min", "max"))
    by_own_texts = np.where(ends[:, 0] == ends[:, 1], ends[:, 0], -1)
    return np.where(low == high, low, by_own_texts).astype(np.int64)


def deal_out(rows: pd.DataFrame, data: Data, folds: np.ndarray, units: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`folds` with none UNPLACED: those rows are split evenly, and the largest share goes to the smallest fold.

    units: [rows], equal for rows that stay together, or for comparisons [rows, 2], equal for copies.
    """
    if not (free := folds == UNPLACED).any():
        return folds
    numbers, sizes = np.unique(folds[folds >= 0], return_counts=True)
    labels = labels[free]
    shares = _shares(rows[free], data, len(numbers), units[free], labels[:, ~np.isnan(labels).all(0)])
    largest_shares = np.argsort(-np.bincount(shares[shares >= 0]), kind="stable")
    smallest_folds = numbers[np.argsort(sizes, kind="stable")]
    homes = np.append(smallest_folds[np.argsort(largest_shares)], -1)  # A share of -1 stays -1.
    folds = folds.copy()
    folds[free] = homes[shares]
    return folds


def _shares(rows: pd.DataFrame, data: Data, count: int, units: np.ndarray, labels: np.ndarray) -> np.ndarray:
    data = replace(data, targets=[])  # The earlier rows give each fold its labels, so these need not.
    if units.ndim == 2:
        with suppress(UserError):  # Too few pairs to cut apart stay together.
            return assign_folds(rows, data, CrossValidation(folds=count), None, units, labels)
        units = linked(units)
    if (count := min(count, len(np.unique(units)))) == 1:
        return np.zeros(len(rows), np.int64)
    return assign_folds(rows, data, CrossValidation(folds=count), None, units, labels)
