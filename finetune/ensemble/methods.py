"""The ways to weight members, and the rule that chooses among them."""

from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from finetune import metrics
from finetune.ensemble.climb import Step, climb, first_step, weights_of
from finetune.ensemble.losses import FROM_PRODUCTS, SMOOTH, GramLosses, Losses, RowLosses, products
from finetune.ensemble.splits import Blocks, Splits
from finetune.thresholds import Thresholds


@dataclass(frozen=True)
class Method:
    name: str
    negative: bool = False
    per_target: bool = False

    def __str__(self) -> str:
        return " ".join([self.name, *["negative=true"] * self.negative, *["per_target=true"] * self.per_target])


# Simplest first. Negative weights are never chosen by score, since a nested score cannot expose their leak: a
# member's prediction falls as its held-out fold's mean rises, in every fold alike, and a negative weight reads that.
LADDER = (Method("best"), Method("mean"), Method("equal"), Method("climb"), Method("climb", per_target=True))


@dataclass
class Fit:
    method: Method
    weights: np.ndarray  # [members, targets]
    climbs: list[list[Step]]  # One for all targets, or one for each.


class Blender:
    """Fits any method on any blocks of rows, once each."""

    def __init__(self, metric: str, predictions: np.ndarray, truth: np.ndarray, splits: Splits) -> None:
        """predictions: [members, rows, targets]. truth: [rows, targets]."""
        self.metric, self.climbed = metric, SMOOTH.get(metric, metric)
        self.predictions, self.truth, self.splits = predictions, truth, splits
        self.one_choice = metrics.exclusive(truth)
        self.ladder = [method for method in LADDER if truth.shape[1] > 1 or not method.per_target]
        self.fit, self._held_out_loss = cache(self._fit), cache(self._score)
        if self.climbed in FROM_PRODUCTS:
            centre = np.ma.masked_invalid(truth).mean(0).filled(0)
            blocks = [splits.rows((block,)) for block in range(len(splits.fold_of))]
            self.sums = np.stack([products(predictions[:, rows], truth[rows], centre) for rows in blocks])

    def choose(self, blocks: Blocks) -> Method:
        """The simplest method whose cross-validated loss within `blocks` is within a standard error of the best's.

        The error is that of the paired differences between folds, so it grows where folds disagree.
        """
        splits = self.splits.inner(blocks)
        losses = np.array([[self._held_out_loss(method, *split) for split in splits] for method in self.ladder])
        losses = losses[:, np.isfinite(losses).all(0)]
        if losses.shape[1] < 2:
            return self.ladder[0]
        behind = losses - losses[losses.mean(1).argmin()]
        error = behind.std(1, ddof=1) / np.sqrt(behind.shape[1])
        return self.ladder[int((behind.mean(1) <= error + 1e-12 * np.abs(losses).min()).argmax())]

    def blend(self, weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        parts = (weights[member] * self.predictions[member, rows] for member in np.flatnonzero(weights.any(1)))
        return reduce(np.add, parts)

    def _fit(self, method: Method, blocks: Blocks) -> Fit:
        members, _, targets = self.predictions.shape
        if method.name == "mean":
            return Fit(method, np.full((members, targets), 1 / members), [])
        groups = [slice(target, target + 1) for target in range(targets)] if method.per_target else [slice(None)]
        weights, climbs = np.empty((members, targets)), []
        for group in groups:
            if method.name == "best":
                steps = [first_step(self._singles(blocks, group))]
            else:
                steps = climb(self._losses(blocks, group), negative=method.negative, equal=method.name == "equal")
            weights[:, group] = weights_of(steps, members)[:, None]
            climbs.append(steps)
        return Fit(method, weights, climbs)

    def _losses(self, blocks: Blocks, targets: slice) -> Losses:
        if self.climbed in FROM_PRODUCTS:
            return GramLosses(self.climbed, self.sums[list(blocks), targets].sum(0))
        rows = self.splits.rows(blocks)
        return RowLosses(self.metric, self.predictions[:, rows, targets], self.truth[rows, targets], self.one_choice)

    def _singles(self, blocks: Blocks, targets: slice) -> np.ndarray:
        if self.metric == self.climbed:
            return self._losses(blocks, targets).singles()
        rows = self.splits.rows(blocks)
        truth, members = self.truth[rows, targets], self.predictions[:, rows, targets]
        return np.array([self._loss(truth, each, self._thresholds(truth, each)) for each in members])

    def _score(self, method: Method, fitted: Blocks, held: Blocks) -> float:
        weights, rows, thresholds = self.fit(method, fitted).weights, self.splits.rows(held), None
        if self.metric == "qwk":
            seen = self.splits.rows(fitted)
            thresholds = self._thresholds(self.truth[seen], self.blend(weights, seen))
        return self._loss(self.truth[rows], self.blend(weights, rows), thresholds)

    def _thresholds(self, truth: np.ndarray, blend: np.ndarray) -> list[Thresholds] | None:
        return metrics.fit_all_thresholds(truth, blend) if self.metric == "qwk" else None

    def _loss(self, truth: np.ndarray, blend: np.ndarray, thresholds: list[Thresholds] | None) -> float:
        return metrics.as_loss(self.metric, metrics.score(self.metric, truth, blend, thresholds))
