"""Scores. Truth and predictions are [rows, targets]; a NaN label is left out, and an undefined score is NaN.

Every metric is a function of sums over rows, so that the report can resample rows with one matrix product.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from finetune.errors import UserError

REGRESSION = ("mcrmse", "rmse", "mae", "pearson", "spearman")
CLASSIFICATION = ("log_loss", "accuracy")
MOST_LEVELS = 101
SMALLEST_PROBABILITY = 1e-15


class Thresholds(TypedDict):
    """A prediction above `cuts[k]` gets at least `grades[k + 1]`."""

    grades: list[float]
    cuts: list[float]


def higher_is_better(name: str) -> bool:
    return name in ("pearson", "spearman", "qwk", "accuracy")


def as_loss(name: str, score: Any) -> Any:
    """A score, or an array of them, turned so that lower is better. An undefined one is the worst."""
    score = np.asarray(score, float)
    return np.where(np.isnan(score), np.inf, -score if higher_is_better(name) else score)[()]


def check_labels(name: str, truth: np.ndarray, targets: Sequence[str]) -> None:
    """Refuse labels that the metric is not defined for."""
    for target, column in zip(targets, truth.T, strict=True):
        levels = np.unique(column[~np.isnan(column)])
        if name in CLASSIFICATION and len(others := np.setdiff1d(levels, [0, 1])):
            raise UserError(
                f'metric={name} needs labels of 0 or 1, but "{target}" holds {others[0]:g}. '
                "Give each class a 0/1 column, or choose another metric."
            )
        if name == "qwk" and len(levels) > MOST_LEVELS:
            raise UserError(
                f'metric=qwk needs grades, at most {MOST_LEVELS} different ones, but "{target}" holds '
                f"{len(levels):,} different values. Round the labels, or choose another metric."
            )


def exclusive(truth: np.ndarray) -> bool:
    """Whether the targets are classes of one choice: several 0/1 columns with at most one 1 in a row."""
    known = np.nan_to_num(truth)
    return truth.shape[1] > 1 and bool(((known == 0) | (known == 1)).all() and (known.sum(1) <= 1).all())


def score(
    name: str, truth: np.ndarray, predictions: np.ndarray, thresholds: Sequence[Thresholds] | None = None
) -> float:
    """For qwk, predictions become grades at `thresholds`, or else go to the nearest grade in `truth`."""
    if name == "qwk":
        predictions = _grades(truth, predictions, thresholds)
    return score_decided(name, truth, predictions, exclusive(truth) if name in CLASSIFICATION else False)


def per_target(
    name: str, truth: np.ndarray, predictions: np.ndarray, thresholds: Sequence[Thresholds] | None = None
) -> np.ndarray:
    if name == "qwk":
        predictions = _grades(truth, predictions, thresholds)
    return _by_column(name, row_terms(name, truth, predictions, False).sum(0))


def decide(name: str, truth: np.ndarray, predictions: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Out-of-fold predictions as the metric sees them: for qwk, grades by thresholds fitted on the other folds."""
    if name != "qwk":
        return predictions
    grades = np.empty(predictions.shape)
    for fold in np.unique(folds):
        held = folds == fold
        fitted = fit_all_thresholds(truth[~held], predictions[~held]) if not held.all() else None
        grades[held] = _grades(truth, predictions[held], fitted)
    return grades


def baseline(name: str, truth: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """For each row, the mean label of the rows outside its fold; for qwk, the grade nearest to that."""
    numbers, codes = np.unique(folds, return_inverse=True)
    cells = np.stack([np.nan_to_num(truth), ~np.isnan(truth)], axis=-1)
    inside = np.zeros((len(numbers), *cells.shape[1:]))
    np.add.at(inside, codes, cells)
    outside = inside.sum(0) - inside
    with np.errstate(invalid="ignore"):
        means = (outside[..., 0] / outside[..., 1])[codes]
    return _grades(truth, means, None) if name == "qwk" else means


def score_decided(name: str, truth: np.ndarray, decided: np.ndarray, one_choice: bool) -> float:
    """The score of some rows, where grades and `exclusive` were settled on the whole table."""
    return float(from_sums(name, row_terms(name, truth, decided, one_choice).sum(0)))


def summarise(
    name: str, truth: np.ndarray, predictions: np.ndarray, folds: np.ndarray, targets: Sequence[str]
) -> dict[str, Any]:
    """The scores of out-of-fold predictions. Rows in fold -1, and rows not predicted yet, are not scored."""
    scored = (folds >= 0) & ~np.isnan(predictions).any(1)
    one_choice = exclusive(truth)
    means = baseline(name, truth, folds)[scored]
    truth, predictions, folds = truth[scored], predictions[scored], folds[scored]
    decided = decide(name, truth, predictions, folds)
    by_target = _by_column(name, row_terms(name, truth, decided, False).sum(0))
    others = CLASSIFICATION if name in CLASSIFICATION else REGRESSION
    summary = {
        "cv": score_decided(name, truth, decided, one_choice),
        "folds": {
            str(fold): score_decided(name, truth[folds == fold], decided[folds == fold], one_choice)
            for fold in np.unique(folds)
        },
        "targets": dict(zip(targets, by_target.tolist(), strict=True)),
        "baseline": score_decided(name, truth, means, one_choice),
        "others": {other: score_decided(other, truth, predictions, one_choice) for other in others if other != name},
    }
    if name == "qwk":
        summary["thresholds"] = fit_all_thresholds(truth, predictions)
    return summary


def row_terms(name: str, truth: np.ndarray, decided: np.ndarray, one_choice: bool) -> np.ndarray:
    """[rows, columns, terms], whose sums over any rows `from_sums` turns into a score. Term 0 counts labels."""
    truth, decided = np.asarray(truth, float), np.asarray(decided, float)
    known = ~np.isnan(truth)
    if name in CLASSIFICATION and one_choice:
        known, terms = known.all(1, keepdims=True), [_choice_term(name, truth, decided)[:, None]]
    elif name in CLASSIFICATION:
        terms = [_choice_term(name, truth.reshape(-1, 1), decided.reshape(-1, 1)).reshape(truth.shape)]
    elif name in ("mcrmse", "rmse"):
        terms = [(decided - truth) ** 2]
    elif name == "mae":
        terms = [np.abs(decided - truth)]
    else:
        if name == "spearman":
            truth, decided = _ranks(truth, known), _ranks(decided, known)
        # Shifting by one of the values keeps the squares small, and a constant's variance exactly zero.
        x, y = truth - _first(truth, known), decided - _first(truth if name == "qwk" else decided, known)
        terms = [x, y, x * x, y * y, x * y]
    return np.stack([known, *(np.where(known, term, 0) for term in terms)], axis=-1)


def from_sums(name: str, sums: np.ndarray) -> np.ndarray:
    """[..., columns, terms] -> [...]: the mean over the columns that have labels. RMSE pools them instead."""
    if name == "rmse":
        sums = sums.sum(-2, keepdims=True)
    labelled = sums[..., 0] > 0
    with np.errstate(invalid="ignore"):
        return np.where(labelled, _by_column(name, sums), 0).sum(-1) / labelled.sum(-1)


def _by_column(name: str, sums: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        means = sums[..., 1:] / sums[..., :1]
        if means.shape[-1] == 1:
            return np.sqrt(means[..., 0]) if name in ("mcrmse", "rmse") else means[..., 0]
        x, y, xx, yy, xy = np.moveaxis(means, -1, 0)
        spread = (xx + yy - 2 * x * y) / 2 if name == "qwk" else np.sqrt((xx - x * x) * (yy - y * y))
        return np.where(spread > 0, (xy - x * y) / spread, np.nan)


def _choice_term(name: str, truth: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Each row's loss or hit, for a choice among the columns and "neither", which gets the chance that is left."""
    right = np.column_stack([1 - truth.sum(1), truth]).argmax(1)
    chances = np.column_stack([1 - chances.sum(1), chances])
    if name == "accuracy":
        return np.where(np.isnan(chances[:, 0]), np.nan, chances.argmax(1) == right)
    chances = chances.clip(SMALLEST_PROBABILITY, 1)
    return -np.log(chances[np.arange(len(right)), right] / chances.sum(1))


def _first(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    return values[known.argmax(0), np.arange(values.shape[1])] if len(values) else np.zeros(values.shape[1])


def _ranks(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Ranks within each column's known cells. Ties share their mean rank."""
    ranks = np.zeros(values.shape)
    for column, rows in enumerate(known.T):
        _, codes, counts = np.unique(values[rows, column], return_inverse=True, return_counts=True)
        ranks[rows, column] = (counts.cumsum() - counts / 2)[codes]
    return np.where(np.isnan(values), np.nan, ranks)


def fit_all_thresholds(truth: np.ndarray, predictions: np.ndarray) -> list[Thresholds]:
    return [fit_thresholds(*pair) for pair in zip(truth.T, predictions.T, strict=True)]


def _grades(truth: np.ndarray, predictions: np.ndarray, thresholds: Sequence[Thresholds] | None) -> np.ndarray:
    chosen = thresholds or [halfway_thresholds(column) for column in truth.T]
    return np.column_stack([apply_thresholds(*pair) for pair in zip(chosen, predictions.T, strict=True)])


def apply_thresholds(thresholds: Thresholds, predictions: np.ndarray) -> np.ndarray:
    grades = np.array(thresholds["grades"] or [np.nan])
    return np.where(np.isnan(predictions), np.nan, grades[np.searchsorted(thresholds["cuts"], predictions)])


def halfway_thresholds(truth: np.ndarray) -> Thresholds:
    grades = np.unique(truth[~np.isnan(truth)])
    return {"grades": grades.tolist(), "cuts": ((grades[1:] + grades[:-1]) / 2).tolist()}


def fit_thresholds(truth: np.ndarray, predictions: np.ndarray) -> Thresholds:
    """The cuts with the highest kappa on these rows, found exactly.

    One minus kappa is a ratio of two sums over rows: the squared error, and the squared error by chance. For a
    guess at that ratio, the best place for each cut is the minimum of a running sum, whatever the other cuts are.
    The cuts give a better guess, and a few rounds reach the optimum (Dinkelbach's method).
    """
    known = ~np.isnan(truth)
    truth, predictions = truth[known], predictions[known]
    best = halfway_thresholds(truth)
    values, codes = np.unique(predictions, return_inverse=True)
    if len(values) < 2 or not best["cuts"]:
        return best
    counts = np.append(0, np.bincount(codes).cumsum())
    sums = np.append(0, np.bincount(codes, truth).cumsum())
    gap = values[-1] - values[0]
    places = np.concatenate([[values[0] - gap], (values[1:] + values[:-1]) / 2, [values[-1] + gap]])
    halfway, mean = np.array(best["cuts"]), truth.mean()

    def disagreement(thresholds: Thresholds) -> float:
        grades = apply_thresholds(thresholds, predictions)
        return float(np.mean((grades - truth) ** 2) / (truth.var() + np.mean((grades - mean) ** 2)))

    ratio = disagreement(best)
    while True:
        pivots = halfway + min(ratio, 1.0) * (mean - halfway)
        cuts = np.sort([places[np.argmin(sums - pivot * counts)] for pivot in pivots])
        trial: Thresholds = {"grades": best["grades"], "cuts": cuts.tolist()}
        if not (reached := disagreement(trial)) < ratio:
            return best
        best, ratio = trial, reached
