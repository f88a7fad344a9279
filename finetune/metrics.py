"""Scores. Truth and predictions are [rows, targets]; a NaN label is left out, and an undefined score is NaN.

Every metric is a function of sums over rows, so that the report can resample rows with one matrix product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

import numpy as np

from finetune.errors import UserError

MOST_LEVELS = 101
_PARTS = 5
SMALLEST_PROBABILITY = 1e-15

Terms = Callable[[np.ndarray, np.ndarray], list[np.ndarray]]


class Thresholds(TypedDict):
    """A prediction above `cuts[k]` gets at least `grades[k + 1]`."""

    grades: list[float]
    cuts: list[float]


@dataclass(frozen=True)
class Metric:
    """Get one from a run's `Task`, which settles `one_choice` from the training labels."""

    name: str
    # (truth, predictions) -> what is summed over the rows. Their means, [..., terms] -> a column's score.
    terms: Terms
    reduce: Callable[[np.ndarray], np.ndarray]
    higher_is_better: bool = False
    # Grades are predictions cut at thresholds. Choices are labels of 0 or 1 against probabilities, scored row by row.
    # Classes are the same, scored class by class, and one whose score is undefined is left out.
    scores: Literal["numbers", "grades", "choices", "classes"] = "numbers"
    # Whether the columns' sums are added up before the score is taken, in place of a mean of the columns' scores.
    pooled: bool = False
    # Ranks, grades and hits change in jumps, so a small step in a blend's weights shows only noise. This is climbed.
    stand_in: str | None = None
    # Whether the columns are the classes of one choice, or each a choice of its own.
    one_choice: bool = False

    @property
    def smooth(self) -> "Metric":
        return self.other(self.stand_in or self.name)

    def other(self, name: str) -> "Metric":
        return replace(METRICS[name], one_choice=self.one_choice)

    def as_loss(self, score: Any) -> Any:
        """A score, or an array of them, turned so that lower is better. An undefined one is the worst."""
        score = np.asarray(score, float)
        return np.where(np.isnan(score), np.inf, -score if self.higher_is_better else score)[()]

    def check_labels(self, truth: np.ndarray, targets: Sequence[str]) -> None:
        """Refuse labels that the metric is not defined for."""
        for target, column in zip(targets, truth.T, strict=True):
            levels = np.unique(column[~np.isnan(column)])
            if self.scores == "choices" and len(others := np.setdiff1d(levels, [0, 1])):
                raise UserError(
                    f'metric={self.name} needs labels of 0 or 1, but "{target}" holds {others[0]:g}. '
                    "Give each class a 0/1 column, or choose another metric."
                )
            if self.scores == "grades" and len(levels) > MOST_LEVELS:
                raise UserError(
                    f'metric={self.name} needs grades, at most {MOST_LEVELS} different ones, but "{target}" holds '
                    f"{len(levels):,} different values. Round the labels, or choose another metric."
                )

    def fit(self, truth: np.ndarray, predictions: np.ndarray) -> list[Thresholds] | None:
        """Each target's best thresholds on these rows, where the metric scores grades."""
        pairs = zip(truth.T, predictions.T, strict=True)
        return [fit_thresholds(*pair) for pair in pairs] if self.scores == "grades" else None

    def seen(
        self, truth: np.ndarray, predictions: np.ndarray, thresholds: Sequence[Thresholds] | None = None
    ) -> np.ndarray:
        """Predictions as the metric sees them. Grades are cut at `thresholds`, or are the nearest in `truth`."""
        if self.scores != "grades":
            return predictions
        return graded(predictions, thresholds or [halfway_thresholds(column) for column in truth.T])

    def decide(self, truth: np.ndarray, predictions: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Out-of-fold predictions as the metric sees them: grades are cut at thresholds fitted on the other folds."""
        if self.scores != "grades":
            return predictions
        if len(folds) > 1 and np.ptp(folds) == 0:  # A lone fold is cut into parts that span its predictions.
            folds = predictions.sum(1).argsort(kind="stable").argsort() % _PARTS
        grades = np.empty(predictions.shape)
        for fold in np.unique(folds):
            held = folds == fold
            fitted = self.fit(truth[~held], predictions[~held]) if not held.all() else None
            grades[held] = self.seen(truth, predictions[held], fitted)
        return grades

    def score(
        self, truth: np.ndarray, predictions: np.ndarray, thresholds: Sequence[Thresholds] | None = None
    ) -> float:
        return self.score_decided(truth, self.seen(truth, predictions, thresholds))

    def score_fold(self, truth: np.ndarray, predictions: np.ndarray) -> float:
        """The score of one fold by itself. Evaluations, fold scores and pruning all use this, so they compare."""
        return self.score_decided(truth, self.decide(truth, predictions, np.zeros(len(truth))))

    def score_decided(self, truth: np.ndarray, decided: np.ndarray) -> float:
        """The score of some rows, whose grades were settled on the whole table."""
        return float(self.from_sums(self.row_terms(truth, decided).sum(0)))

    def per_target(self, truth: np.ndarray, decided: np.ndarray) -> np.ndarray:
        return self.by_column(replace(self, one_choice=False).row_terms(truth, decided).sum(0))

    def row_terms(self, truth: np.ndarray, decided: np.ndarray) -> np.ndarray:
        """[rows, columns, terms], whose sums over any rows `from_sums` turns into a score. Term 0 counts labels."""
        truth, decided = np.asarray(truth, float), np.asarray(decided, float)
        known = ~np.isnan(truth)
        if self.scores != "choices":
            terms = self.terms(truth, decided)
        elif self.one_choice:
            known, terms = known.all(1, keepdims=True), self.terms(truth[:, None], decided[:, None])
        else:
            terms = self.terms(truth[..., None], decided[..., None])
        return np.stack([known, *(np.where(known, term, 0) for term in terms)], axis=-1)

    def from_sums(self, sums: np.ndarray) -> np.ndarray:
        """[..., columns, terms] -> [...]: the mean over the columns that have labels."""
        if self.pooled:
            sums = sums.sum(-2, keepdims=True)
        scores = self.by_column(sums)
        counted = ~np.isnan(scores) if self.scores == "classes" else sums[..., 0] > 0
        with np.errstate(invalid="ignore"):
            return np.where(counted, scores, 0).sum(-1) / counted.sum(-1)

    def by_column(self, sums: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.reduce(sums[..., 1:] / sums[..., :1])


def squared_errors(truth: np.ndarray, predictions: np.ndarray) -> list[np.ndarray]:
    return [(predictions - truth) ** 2]


def absolute_errors(truth: np.ndarray, predictions: np.ndarray) -> list[np.ndarray]:
    return [np.abs(predictions - truth)]


def cross_products(truth: np.ndarray, predictions: np.ndarray, origin: np.ndarray | None = None) -> list[np.ndarray]:
    # Shifting by one of the values keeps the squares small, and a constant's variance exactly zero.
    known = ~np.isnan(truth)
    x, y = truth - _first(truth, known), predictions - _first(predictions if origin is None else origin, known)
    return [x, y, x * x, y * y, x * y]


def _rank_products(truth: np.ndarray, predictions: np.ndarray) -> list[np.ndarray]:
    return cross_products(*(_ranks(each, ~np.isnan(truth)) for each in (truth, predictions)))


def _grade_products(truth: np.ndarray, grades: np.ndarray) -> list[np.ndarray]:
    return cross_products(truth, grades, origin=truth)  # Kappa, unlike a correlation, counts a shift as an error.


def _surprises(truth: np.ndarray, chances: np.ndarray) -> list[np.ndarray]:
    chances = _with_neither(chances).clip(SMALLEST_PROBABILITY, 1)
    shares = _with_neither(truth)
    if truth.shape[-1] > 1:  # Soft labels that were rounded leave a little over, which is no vote for "neither".
        shares[..., 0] = ~truth.any(-1)
    return [-(shares * np.log(chances / chances.sum(-1, keepdims=True))).sum(-1)]


def _hits(truth: np.ndarray, chances: np.ndarray) -> list[np.ndarray]:
    hits = _with_neither(chances).argmax(-1) == _with_neither(truth).argmax(-1)
    return [np.where(np.isnan(chances).any(-1), np.nan, hits)]


def agreements(truth: np.ndarray, chances: np.ndarray) -> list[np.ndarray]:
    """For pairs, the share of raters who chose as the model does. An even chance agrees with half."""
    return [(0.5 + np.sign(chances - 0.5) * (truth - 0.5))[..., 0]]


def _likeliest(chances: np.ndarray) -> np.ndarray:
    """1 for each row's likeliest class. One column is a choice between it and its absence."""
    if chances.shape[1] == 1:
        return np.where(np.isnan(chances), np.nan, chances > 0.5)
    chosen = chances.argmax(1)[:, None] == np.arange(chances.shape[1])
    return np.where(np.isnan(chances), np.nan, chosen & chances.any(1, keepdims=True))


def _matches(truth: np.ndarray, chances: np.ndarray) -> list[np.ndarray]:
    truth, chosen = _likeliest(truth), _likeliest(chances)
    return [truth * chosen, truth + chosen]


def _placements(truth: np.ndarray, chances: np.ndarray) -> list[np.ndarray]:
    """Each row's share of the other side that it is rightly ranked against (DeLong et al. 1988).

    Both sides' means are the AUC. With half of that taken off each, their sum varies under resampling as the AUC does.
    """
    truth = _likeliest(truth)
    yes, no = truth == 1, truth == 0
    ranks = _ranks(chances, yes | no)
    with np.errstate(invalid="ignore", divide="ignore"):
        above = np.where(yes, ranks - _ranks(chances, yes), 0) / no.sum(0)
        below = 1 - (ranks - _ranks(chances, no)) / yes.sum(0)
        half = above.sum(0) / yes.sum(0) / 2
    return [1.0 * yes, yes * (above - half), no * (below - half)]


def _with_neither(chances: np.ndarray) -> np.ndarray:
    """[rows, choices, classes], with one more class in front that gets the chance that is left."""
    return np.concatenate([1 - chances.sum(-1, keepdims=True), chances], axis=-1)


def _mean(means: np.ndarray) -> np.ndarray:
    return means[..., 0]


def _root(means: np.ndarray) -> np.ndarray:
    return np.sqrt(means[..., 0])


def _f1(means: np.ndarray) -> np.ndarray:
    return 2 * means[..., 0] / means[..., 1]


def _auc(means: np.ndarray) -> np.ndarray:
    share, above, below = np.moveaxis(means, -1, 0)
    return above / share + below / (1 - share)


def _correlation(means: np.ndarray) -> np.ndarray:
    x, y, xx, yy, xy = np.moveaxis(means, -1, 0)
    spread = np.sqrt((xx - x * x) * (yy - y * y))
    return np.where(spread > 0, (xy - x * y) / spread, np.nan)


def _kappa(means: np.ndarray) -> np.ndarray:
    x, y, xx, yy, xy = np.moveaxis(means, -1, 0)
    spread = (xx + yy - 2 * x * y) / 2
    return np.where(spread > 0, (xy - x * y) / spread, np.nan)


METRICS = {
    each.name: each
    for each in (
        Metric("mcrmse", squared_errors, _root),
        Metric("rmse", squared_errors, _root, pooled=True),
        Metric("mae", absolute_errors, _mean),
        Metric("pearson", cross_products, _correlation, higher_is_better=True),
        Metric("spearman", _rank_products, _correlation, higher_is_better=True, stand_in="pearson"),
        Metric("qwk", _grade_products, _kappa, higher_is_better=True, scores="grades", stand_in="pearson"),
        Metric("log_loss", _surprises, _mean, scores="choices"),
        Metric("accuracy", _hits, _mean, higher_is_better=True, scores="choices", stand_in="mcrmse"),
        Metric("f1", _matches, _f1, higher_is_better=True, scores="classes", stand_in="mcrmse"),
        Metric("auc", _placements, _auc, higher_is_better=True, scores="classes", stand_in="mcrmse"),
    )
}


def _first(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    return values[known.argmax(0), np.arange(values.shape[1])] if len(values) else np.zeros(values.shape[1])


def _ranks(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Ranks within each column's known cells. Ties share their mean rank."""
    ranks = np.zeros(values.shape)
    for column, rows in enumerate(known.T):
        _, codes, counts = np.unique(values[rows, column], return_inverse=True, return_counts=True)
        ranks[rows, column] = (counts.cumsum() - counts / 2)[codes]
    return np.where(np.isnan(values), np.nan, ranks)


def apply_thresholds(thresholds: Thresholds, predictions: np.ndarray) -> np.ndarray:
    grades = np.array(thresholds["grades"] or [np.nan])
    return np.where(np.isnan(predictions), np.nan, grades[np.searchsorted(thresholds["cuts"], predictions)])


def graded(predictions: np.ndarray, thresholds: Sequence[Thresholds]) -> np.ndarray:
    return np.column_stack([apply_thresholds(*pair) for pair in zip(thresholds, predictions.T, strict=True)])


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
