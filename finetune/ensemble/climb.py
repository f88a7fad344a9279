"""Hill climbing: start from the best member, and take the step that helps most until none does.

A lower loss is better, and an undefined one is infinite.
"""

from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from finetune.metrics import Metric, absolute_errors, cross_products, squared_errors

FROM_PRODUCTS = (squared_errors, cross_products)

SMALLEST_GAIN = 1e-6
"""As a share of the loss. Less than this does not count as helping."""

MOST_STEPS = 1000


class Losses(Protocol):
    def singles(self) -> np.ndarray:
        """[members]: the loss of each alone."""

    def best_steps(self, weights: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each member, the lowest loss of `(1 - share) * blend + share * member`, and that share."""


def products(predictions: np.ndarray, truth: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The Gram matrix of [each member's residuals, the centred label, 1] over labelled rows: [targets, m+2, m+2].

    Those of disjoint rows add up, so one pass over the rows serves every split.
    """
    result = np.empty((truth.shape[1], len(predictions) + 2, len(predictions) + 2))
    for target, labels in enumerate(truth.T):
        columns = np.empty((len(predictions) + 2, len(labels)))
        np.subtract(predictions[:, :, target], labels, out=columns[:-2])
        columns[-2], columns[-1] = labels - centre[target], 1
        columns[:, np.isnan(labels)] = 0
        result[target] = columns @ columns.T
    return result


class GramLosses:
    """Weights sum to 1, so a blend's residual is the blend of the residuals, and no step needs the rows."""

    def __init__(self, metric: Metric, sums: np.ndarray) -> None:
        """sums: from `products`."""
        self.metric, self.correlates = metric, metric.terms is cross_products
        sums = sums.sum(0, keepdims=True) if metric.pooled else sums
        sums = sums[sums[:, -1, -1] > 0]
        moments = sums / sums[:, -1:, -1:]
        if self.correlates:
            moments = moments - moments[:, -1:, :] * moments[:, :, -1:]
        self.gram, self.with_label, self.label_variance = moments[:, :-2, :-2], moments[:, :-2, -2], moments[:, -2, -2]
        self.diagonal = np.diagonal(self.gram, axis1=1, axis2=2)

    def singles(self) -> np.ndarray:
        return self._loss(self.diagonal[..., None], self.with_label[..., None])[:, 0]

    def best_steps(self, weights: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cross = self.gram @ weights
        own = (cross @ weights)[:, None]
        coefficients = np.stack([np.broadcast_to(own, cross.shape), cross, self.diagonal], axis=-1)
        squares = coefficients @ np.stack([(1 - shares) ** 2, 2 * shares * (1 - shares), shares**2])
        with_label = self.with_label[..., None]  # Only Pearson reads it.
        if self.correlates:
            with_label = (self.with_label @ weights)[:, None, None] * (1 - shares) + with_label * shares
        losses = self._loss(squares, with_label)
        return losses.min(1), shares[losses.argmin(1)]

    def _loss(self, squares: np.ndarray, with_label: np.ndarray) -> np.ndarray:
        """[targets, members, shares] moments of the residuals -> [members, shares]."""
        with np.errstate(invalid="ignore", divide="ignore"):
            if not self.correlates:
                return self.metric.as_loss(np.sqrt(np.maximum(squares, 0)).sum(0) / len(squares))
            label = self.label_variance[:, None, None]
            variance = label + 2 * with_label + squares
            # A constant's variance comes out as rounding noise.
            variance = np.where(variance > 1e-12 * (label + squares), variance, np.nan)
            return self.metric.as_loss(((label + with_label) / np.sqrt(label * variance)).sum(0) / len(squares))


class RowLosses:
    """For MAE and log loss, which need the rows. Both are convex in the share, so it is found by bisection."""

    def __init__(self, metric: Metric, predictions: np.ndarray, truth: np.ndarray) -> None:
        """predictions: [members, rows, targets]."""
        self.metric, self.predictions, self.truth = metric, predictions, truth
        if metric.terms is absolute_errors:  # As one dot product over the residuals, it is many times quicker.
            known = ~np.isnan(truth)
            self.predictions = np.ascontiguousarray((predictions - truth)[:, known])
            self.cell_weights = (known / np.maximum(known.sum(0) * known.any(0).sum(), 1))[known]

    def singles(self) -> np.ndarray:
        return np.array([self._loss(each) for each in self.predictions])

    def best_steps(self, weights: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        used = np.flatnonzero(weights)
        blend = np.tensordot(weights[used], self.predictions[used], 1)
        now = self._loss(blend)
        sides = [side for side in (shares[shares > 0], shares[shares < 0][::-1]) if len(side)]
        found = [min(self._search(blend, member - blend, side, now) for side in sides) for member in self.predictions]
        losses, chosen = np.array(found).T
        return losses, chosen

    def _search(self, blend: np.ndarray, towards: np.ndarray, shares: np.ndarray, now: float) -> tuple[float, float]:
        """shares: leading away from 0."""
        at = cache(lambda place: self._loss(blend + shares[place] * towards))
        # Most members do not help at all, which their smallest share shows.
        if not at(0) < now:
            return at(0), shares[0]
        low, high = 0, len(shares) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if at(middle + 1) < at(middle) else (low, middle)
        return at(low), shares[low]

    def _loss(self, blend: np.ndarray) -> float:
        if self.metric.terms is absolute_errors:
            return float(np.abs(blend) @ self.cell_weights)
        return self.metric.as_loss(self.metric.score_decided(self.truth, blend))


@dataclass(frozen=True)
class Step:
    """The blend becomes `(1 - share) * blend + share * member`."""

    member: int
    share: float
    loss: float


def first_step(singles: np.ndarray) -> Step:
    return Step(int(singles.argmin()), 1.0, float(singles.min()))


def climb(losses: Losses, *, negative: bool = False, equal: bool = False) -> list[Step]:
    """Shares go in steps of 0.01 up to 0.5 or, with `equal`, are those that weight all chosen members alike."""
    singles = losses.singles()
    steps = [first_step(singles)]
    weights = weights_of(steps, len(singles))
    shares = np.array([hundredths / 100 for hundredths in range(-50 if negative else 1, 51) if hundredths])
    while len(steps) < MOST_STEPS:
        after, chosen = losses.best_steps(weights, np.array([1 / (len(steps) + 1)]) if equal else shares)
        if equal:
            after[weights > 0] = np.inf
        member, now = int(after.argmin()), steps[-1].loss
        if not np.isfinite(after[member]) or now - after[member] <= SMALLEST_GAIN * abs(after[member]):
            break
        steps.append(Step(member, float(chosen[member]), float(after[member])))
        _take(steps[-1], weights)
    return steps


def weights_of(steps: list[Step], members: int) -> np.ndarray:
    weights = np.zeros(members)
    for step in steps:
        _take(step, weights)
    return weights


def _take(step: Step, weights: np.ndarray) -> None:
    weights *= 1 - step.share
    weights[step.member] += step.share
