"""Folds that are balanced over all targets, keep groups and duplicates whole, and ignore row order."""

import re
import unicodedata

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.errors import UserError
from finetune.tables.cells import first, quoted
from finetune.tables.copies import Prints, hash_cells, mixed, text_keys
from finetune.tables.pairs import cut_graph, linked

_BINS = 10
_MOST_STRATA = 100
# Units that are placed one by one: this many of the most awkward, and this many others.
_PLACED = 4000


def assign_folds(
    rows: pd.DataFrame,
    data: Data,
    cv: CrossValidation,
    imported: np.ndarray | None = None,
    copies: np.ndarray | None = None,
    labels: np.ndarray | None = None,
) -> np.ndarray:
    """Each row's fold. Rows in fold -1 are never scored.

    copies: [rows], or for comparisons [rows, 2], equal for copies. labels: what to balance, by default the targets.
    """
    groups = _group_keys(rows, data, cv.group) if cv.group else None
    if imported is not None or cv.column:
        folds = _read_folds(rows, data, str(cv.column)) if imported is None else np.asarray(imported, np.int64)
        if groups is not None and (row := first(_parted(groups, folds))) is not None:
            raise UserError(
                f"The imported folds split the group {quoted(str(rows[cv.group].iloc[row]))} of cv.group={cv.group}. "
                "Import folds that keep each group whole, or unset cv.group."
            )
    elif cv.folds == 0:
        return np.full(len(rows), -1)
    else:
        if cv.folds == 1:
            raise UserError(
                "cv.folds=1 leaves no rows to train on. Use 2 or more, or 0 to train one model on all rows."
            )
        labels = rows[sorted(data.targets)].to_numpy(float) if labels is None else labels
        labels = np.hstack([labels, _strata(rows[cv.stratify])]) if cv.stratify else labels
        if groups is None and copies is not None and copies.ndim == 2:
            if np.bincount(chains := linked(copies)).max() > len(rows) / cv.folds:
                return _folds_of_pairs(copies, cv)
            copies = chains
        folds = _make_folds(rows, data, cv, groups, copies, labels)
    _check_training_rows(rows, data, folds)
    return folds


def unit_codes(rows: pd.DataFrame, data: Data, group: str | None) -> np.ndarray:
    """From 0, the same for rows that belong together: a group or, without groups, a text and its copies."""
    keys = _group_keys(rows, data, group) if group else _copies(rows, data)
    return np.unique(keys, return_inverse=True)[1]


def parted_copies(copies: np.ndarray, folds: np.ndarray) -> int:
    """How many rows have a copy in another fold."""
    return int(_parted(copies, np.asarray(folds)).sum())


def _copies(rows: pd.DataFrame, data: Data) -> np.ndarray:
    return text_keys(rows, data) if data.rules == 1 else Prints.of(rows, data.text_columns).copies()


def _least(keys: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """For each row, the least of the keys in its set."""
    return pd.Series(keys).groupby(sets, sort=False).transform("min").to_numpy()


def _parted(keys: np.ndarray, folds: np.ndarray) -> np.ndarray:
    return pd.Series(folds).groupby(keys).transform("nunique").to_numpy() > 1


def _group_keys(rows: pd.DataFrame, data: Data, name: str) -> np.ndarray:
    if (row := first(rows[name].isna() | (rows[name].astype("str").str.strip() == ""))) is not None:
        raise UserError(
            f'cv.group: "{name}" is empty in the row with id {quoted(rows[data.id_column].iloc[row])}. '
            "Give every row a group, also where a spreadsheet has merged cells."
        )
    codes, values = pd.factorize(rows[name])
    keys = hash_cells(pd.Series(values))
    if data.rules > 1:
        same_name, _ = pd.factorize(values.map(_group_name))
        keys = _least(keys, same_name)
    return keys[codes]


def _group_name(value: object) -> str:
    """A group's name without what typing or a spreadsheet changes: case, spacing, and 7 against 7.0."""
    name = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    return re.sub(r"^([+-]?\d+)\.0*$", r"\1", name)


def _read_folds(rows: pd.DataFrame, data: Data, name: str) -> np.ndarray:
    folds = pd.to_numeric(rows[name], errors="coerce").to_numpy(float, na_value=np.nan)
    if (row := first(~((folds >= -1) & (folds < 2**31) & (folds == folds.round())))) is not None:
        raise UserError(
            f'cv.column: "{name}" is {quoted(str(rows[name].iloc[row]))} in the row with id '
            f"{quoted(rows[data.id_column].iloc[row])}. A fold is a whole number from 0, or -1 to always train on "
            "the row. To keep rows with the same value together, use cv.group."
        )
    return folds.astype(np.int64)


def _check_training_rows(rows: pd.DataFrame, data: Data, folds: np.ndarray) -> None:
    if (folds < 0).all():
        raise UserError("Every imported fold is -1, so no row would be scored. To train on all rows, set cv.folds=0.")
    for name in data.targets:
        labelled = np.unique(folds[(rows[name].notna() & (rows[name] != "")).to_numpy()])
        if len(labelled) == 1 and labelled[0] >= 0:
            raise UserError(
                f'Every label of "{name}" is in fold {labelled[0]}, whose model would have none to learn from. '
                "Label rows in other folds too, or change the folds."
            )


def _make_folds(
    rows: pd.DataFrame,
    data: Data,
    cv: CrossValidation,
    groups: np.ndarray | None,
    copies: np.ndarray | None,
    labels: np.ndarray,
) -> np.ndarray:
    """A unit is a group or a set of duplicates. Everything here is put in an order that the content alone decides."""
    if groups is not None:
        keys = groups
    else:
        # Named by its ids, a unit keeps its fold when a template brings in more columns.
        names = hash_cells(rows[data.id]) if data.id else text_keys(rows, data)
        keys = _least(names, _copies(rows, data) if copies is None else copies)
    distinct, units = np.unique(keys, return_inverse=True)
    if len(distinct) < cv.folds:
        kind = "different texts" if groups is None else f'groups in "{cv.group}"'
        fewer = f"cv.folds={len(distinct)} or fewer" if len(distinct) > 1 else "cv.folds=0 to train on all rows"
        raise UserError(f"cv.folds is {cv.folds}, but there are only {len(distinct)} {kind}. Set {fewer}.")
    draws = mixed(distinct + np.uint64((cv.seed + 1) * 0x9E3779B97F4A7C15 % 2**64))
    units = np.argsort(np.argsort(draws))[units]
    order = np.lexsort((*labels.T, units))  # Even sums of floats must not depend on row order.
    return _balance(units[order], labels[order], cv.folds)[units]


def _strata(column: pd.Series) -> np.ndarray:
    """[rows, n] to balance beside the labels: a column's numbers, or a flag for each of its commonest values."""
    numbers = pd.to_numeric(column.where(column != ""), errors="coerce").to_numpy(float, na_value=np.nan)
    counts = column.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    if len(counts) > _MOST_STRATA and np.isfinite(numbers[(column != "").to_numpy()]).all():
        return numbers[:, None]
    ranks = counts.index.get_indexer(pd.Index(column))
    return (ranks[:, None] == np.arange(min(len(counts), _MOST_STRATA))).astype(float)


def _folds_of_pairs(texts: np.ndarray, cv: CrossValidation) -> np.ndarray:
    if cv.stratify:
        raise UserError("cv.stratify cannot act: the pairs share so many texts that those decide the folds. Remove it.")
    folds = cut_graph(mixed(texts + np.uint64(cv.seed)), cv.folds)
    if len(np.unique(folds[folds >= 0])) < cv.folds:
        raise UserError(
            f"The pairs share so many texts that {cv.folds} folds cannot each have pairs of their own. Use fewer "
            "folds, more different texts, or cv.folds=0 to train on all pairs."
        )
    return folds


def _balance(units: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Each unit's fold, such that folds are alike in size, and in each target's mean and histogram.

    Large units and rare labels go first, each to the fold that lacks most of what it brings. In a big table most
    units are simply dealt out beforehand, and those placed one by one make up for the chance differences.
    """
    sizes = np.bincount(units)
    bins = [_bins(column) for column in labels.T]
    rarest = np.full(len(sizes), len(units))
    for codes in bins:
        np.minimum.at(rarest, units, np.bincount(codes)[codes])
    # Ordering by powers of two leaves the seed some say.
    order = np.lexsort((np.frexp(rarest)[1], -np.frexp(sizes)[1]))
    chosen = (np.arange(len(order)) < max(_PLACED, count)) | (order < _PLACED)
    placed, dealt = order[chosen], order[~chosen]
    folds = np.empty(len(sizes), np.int64)
    folds[dealt] = np.arange(len(dealt)) % count
    folds[placed] = count + np.arange(len(placed))
    profiles = _profiles(folds[units], count + len(placed), labels, bins)
    loads, filled = profiles[:count], np.bincount(folds[dealt], sizes[dealt], count)
    for unit, profile in zip(placed, profiles[count:], strict=True):
        # Only a fold near the smallest may grow, which keeps sizes even and leaves no fold empty.
        allowed = filled <= filled.min() + (sizes[unit] // 2 if filled.all() else 0)
        folds[unit] = fold = np.where(allowed, (loads * profile).sum(1).round(6), np.inf).argmin()
        loads[fold] += profile
        filled[fold] += sizes[unit]
    return folds


def _bins(column: np.ndarray) -> np.ndarray:
    """A target's classes, or its deciles if it has many values. Empty cells have a bin of their own."""
    known = np.sort(column[~np.isnan(column)])
    edges = np.unique(known)
    if len(edges) > 2 * _BINS:
        edges = known[len(known) * np.arange(1, _BINS) // _BINS]
    return np.where(np.isnan(column), len(edges) + 1, np.searchsorted(edges, column))


def _profiles(owners: np.ndarray, count: int, labels: np.ndarray, bins: list[np.ndarray]) -> np.ndarray:
    """[count, traits]: what each owner's rows add up to, with every trait on a like scale."""
    traits = []
    for column, codes in zip(labels.T, bins, strict=True):
        shares = np.bincount(codes) / len(codes)
        histograms = np.bincount(owners * len(shares) + codes, minlength=count * len(shares)).reshape(count, -1)
        excess = histograms - histograms.sum(1, keepdims=True) * shares
        traits.append(excess[:, shares > 0] / np.sqrt(shares[shares > 0]))
        standard = np.nan_to_num((column - np.nanmean(column)) / (np.nanstd(column) or 1))
        traits.append(3 * np.bincount(owners, standard, count)[:, None])  # The mean counts as much as ten bins.
    return np.hstack([np.zeros((count, 0)), *traits])
