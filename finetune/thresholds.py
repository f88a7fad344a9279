"""Cut points that turn one target's predictions into grades, for quadratic weighted kappa."""

from typing import TypedDict

import numpy as np


class Thresholds(TypedDict):
    """A prediction above `cuts[k]` gets at least `grades[k + 1]`."""

    grades: list[float]
    cuts: list[float]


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
