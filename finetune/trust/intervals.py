"""Conformal intervals and sets: a new prediction is as far off as the run's held-out ones were.

The bound is an order statistic of the held-out errors (Vovk et al. 2005). Errors are first divided by a scale that
follows the prediction and the text's length, for the targets where cross-validation shows that this helps.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from finetune.data.template import normal_text
from finetune.errors import UserError
from finetune.metrics import Thresholds, apply_thresholds
from finetune.tasks import Classes, Task

_QUANTILES = 2000
_FEWEST_SCALED, _MOST_SCALED = 200, 50_000
_PARTS = 5
# In rows' worth of evidence that a coefficient of the scale is 0.
_SHRINKAGE = 50
_LEVELS_COMPARED = (0.8, 0.9, 0.95)
# So many labels at the lowest or highest value show that the scale ends there.
_AT_AN_END = 3


@dataclass(frozen=True)
class HeldOut:
    """Predictions of rows that their model never saw. truth, predictions: [rows, outputs]. lengths: `text_lengths`."""

    truth: np.ndarray
    predictions: np.ndarray
    lengths: np.ndarray
    # Rows with one number here are never on both sides when the scale is cross-validated.
    folds: np.ndarray

    def take(self, rows: np.ndarray) -> "HeldOut":
        return HeldOut(*(getattr(self, each.name)[rows] for each in fields(self)))


def text_lengths(rows: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """[rows, columns], in characters, however the file stored its line ends and accents."""
    lengths = [[len(normal_text(text)) for text in rows[name].tolist()] for name in columns]
    return np.array(lengths, float).reshape(len(columns), len(rows)).T


@dataclass(frozen=True)
class Intervals:
    """Each array has a line for each target. Classes have one line, since they are one choice."""

    FILE = "intervals.safetensors"

    counts: np.ndarray
    # [targets, quantiles]: sorted errors over their scales, and as they are.
    errors: np.ndarray
    plain_errors: np.ndarray
    # [targets, 2, signs]: the middle and the reach of each sign of difficulty. [targets, 2 * signs + 1]: their weights.
    ranges: np.ndarray
    weights: np.ndarray
    # [targets, 2]: where the labels' scale ends, or infinity.
    ends: np.ndarray

    @classmethod
    def fit(cls, task: Task, held_out: HeldOut) -> "Intervals":
        lines = []
        for target, errors in enumerate(_errors(task, held_out.truth, held_out.predictions).T):
            known = ~np.isnan(errors)
            signs, errors = _signs(held_out.predictions[:, target], held_out.lengths)[known], errors[known]
            low, high = np.quantile(signs, [0.01, 0.99], axis=0) if known.any() else np.zeros((2, signs.shape[1]))
            ranges = np.array([(high + low) / 2, (high - low) / 2])
            terms = _terms(signs, ranges)
            weights, scales = np.zeros(terms.shape[1]), np.ones(len(errors))
            # A probability already says how sure the model is.
            if not task.gives_chances and len(errors) >= _FEWEST_SCALED and errors.any():
                weights, scales = _scale_if_it_helps(terms, errors, held_out.folds[known]) or (weights, scales)
            ends = (0, 1) if task.gives_chances else _ends(held_out.truth[known, target])
            lines.append((len(errors), _quantiles(errors / scales), _quantiles(errors), ranges, weights, ends))
        return cls(*map(np.array, zip(*lines, strict=True)))

    @property
    def constant(self) -> "Intervals":
        """With one width for every text."""
        return replace(self, errors=self.plain_errors, weights=np.zeros_like(self.weights))

    def supports(self, level: float) -> bool:
        return bool(_rank(level, int(self.counts.min())) <= self.counts.min())

    def reach(self, level: float) -> np.ndarray:
        """[targets]: the scaled error that a new row stays within, with a chance of at least `level`."""
        if not self.supports(level):
            raise UserError(
                f"interval={level} needs at least {math.ceil(level / (1 - level) - 1e-9):,} held-out labels for each "
                f"target, and there are {self.counts.min():,}. Lower it, or train on more rows."
            )
        places = [(_rank(level, count) - 1) * _QUANTILES // count for count in self.counts.tolist()]
        return self.errors[np.arange(len(places)), places]

    def bounds(
        self, level: float, predictions: np.ndarray, lengths: np.ndarray, thresholds: Sequence[Thresholds] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The low and the high ends, [rows, targets]. With `thresholds`, the lowest and highest grade in between."""
        scales = [
            np.exp((_terms(_signs(column, lengths), ranges) * weights).sum(1))
            for column, ranges, weights in zip(predictions.T, self.ranges, self.weights, strict=True)
        ]
        # Rounding must not shut out a label whose error equals the bound.
        reach = np.column_stack(scales) * self.reach(level) * (1 + 1e-12)
        low = np.minimum(np.maximum(predictions - reach, self.ends[:, 0]), predictions)
        high = np.maximum(np.minimum(predictions + reach, self.ends[:, 1]), predictions)
        for target, each in enumerate(thresholds or ()):
            grades, given = np.array(each["grades"]), apply_thresholds(each, predictions[:, target])
            low[:, target] = np.minimum(np.append(grades, np.inf)[grades.searchsorted(low[:, target])], given)
            high[:, target] = np.maximum(
                np.append(-np.inf, grades)[grades.searchsorted(high[:, target], "right")], given
            )
        return low, high

    def sets(self, level: float, chances: np.ndarray) -> np.ndarray:
        """[rows, classes]: which classes are likely enough. The likeliest always is."""
        return (1 - chances <= self.reach(level)) | (chances == chances.max(1, keepdims=True))

    def columns(
        self,
        task: Task,
        level: float,
        predictions: np.ndarray,
        lengths: np.ndarray,
        thresholds: list[Thresholds] | None,
    ) -> dict[str, Any]:
        if not isinstance(task, Classes):
            ends = zip(("low", "high"), self.bounds(level, predictions, lengths, thresholds), strict=True)
            found = {end: task.typed(values, thresholds) for end, values in ends}
            return {f"{name}_{end}": found[end][name] for name in task.outputs for end in found}
        sets = self.sets(level, predictions)
        if not task.classes:
            return {f"{name}_set": column for name, column in zip(task.targets, sets.T.astype(np.int64), strict=True)}
        kinds, codes = np.unique(sets, axis=0, return_inverse=True)
        names = [json.dumps(np.array(task.classes)[each].tolist(), ensure_ascii=False) for each in kinds]
        return {f"{task.targets[0]}_set": np.array(names, object)[codes.ravel()]}

    def outcomes(
        self, task: Task, level: float, held_out: HeldOut, thresholds: list[Thresholds] | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """[rows, targets] twice: whether the label lies inside, and the width or the set's size. NaN with no label."""
        truth = held_out.truth
        if isinstance(task, Classes):
            sets = self.sets(level, held_out.predictions)
            found = _at_true_class(truth, sets), sets.sum(1, keepdims=True)
            truth = truth[:, :1]
        else:
            low, high = self.bounds(level, held_out.predictions, held_out.lengths, thresholds)
            found = (low <= truth) & (truth <= high), high - low
        return np.where(np.isnan(truth), np.nan, found[0]), np.where(np.isnan(truth), np.nan, found[1])


def _errors(task: Task, truth: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    if not isinstance(task, Classes):
        return np.abs(predictions - truth)
    return np.where(np.isnan(truth[:, :1]), np.nan, 1 - _at_true_class(truth, predictions))


def _at_true_class(truth: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[rows, 1]. A class that training never saw has no column, and gets 0."""
    return np.take_along_axis(values, truth.argmax(1)[:, None], 1) * truth.any(1, keepdims=True)


def _rank(level: float, count: int) -> int:
    return max(1, math.ceil(level * (count + 1) - 1e-9))


def _quantiles(errors: np.ndarray) -> np.ndarray:
    """A fixed number of them. Each is rounded up to an order statistic, so that the guarantee still holds."""
    if not len(errors):
        return np.zeros(_QUANTILES)
    return np.sort(errors)[(np.arange(1, _QUANTILES + 1) * len(errors) - 1) // _QUANTILES]


def _ends(labels: np.ndarray) -> tuple[float, float]:
    low, high = labels.min(initial=np.inf), labels.max(initial=-np.inf)
    tied = [(labels == end).sum() >= _AT_AN_END for end in (low, high)]
    return low if tied[0] else -np.inf, high if tied[1] else np.inf


def _signs(predictions: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[rows, signs]: what may tell an easy text from a hard one."""
    return np.column_stack([predictions, np.log1p(lengths)])


def _terms(signs: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Beyond the range that the held-out rows had, a sign counts as at its edge."""
    middle, reach = ranges
    inside = 2 * ((signs - middle) / np.where(reach > 0, reach, np.inf)).clip(-1, 1)
    return np.column_stack([np.ones(len(signs)), inside, inside**2 / 2])


def _scale_if_it_helps(
    terms: np.ndarray, errors: np.ndarray, folds: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale's weights, and each row's scale from a fit without that row."""
    numbers, parts = np.unique(folds, return_inverse=True)
    parts = (parts if len(numbers) > 1 else errors.argsort(kind="stable").argsort()) % _PARTS
    sizes, scales = errors / errors.mean(), np.empty(len(errors))
    for held in (parts == part for part in np.unique(parts)):
        scales[held] = np.exp(terms[held] @ _fit_scale(terms[~held], sizes[~held]))
    # How much likelier each error is under its own scale than under their mean.
    gains = sizes - sizes / scales - np.log(scales)
    clear = gains.mean() > gains.std() / np.sqrt(len(gains))
    widths = (
        np.quantile(sizes / scales, _LEVELS_COMPARED) * scales.mean() / np.quantile(sizes, _LEVELS_COMPARED).clip(1e-12)
    )
    return (_fit_scale(terms, sizes), scales) if clear and widths.mean() < 1 else None


def _fit_scale(terms: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A gamma regression with a log link, by Fisher scoring. No single row can pull hard on it."""
    step = -(-len(sizes) // _MOST_SCALED)
    terms, sizes = terms[::step], sizes[::step]
    penalty = _SHRINKAGE * (np.arange(terms.shape[1]) > 0)
    inverse, weights = np.linalg.inv(terms.T @ terms + np.diag(penalty)), np.zeros(terms.shape[1])
    for _ in range(10):
        weights += inverse @ (terms.T @ ((sizes * np.exp(-terms @ weights)).clip(max=8) - 1) - penalty * weights)
    return weights
