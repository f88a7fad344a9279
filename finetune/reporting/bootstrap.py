"""How sure a figure is, from drawing the rows again at random. Rows that belong together are drawn together."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from finetune.metrics import Metric

RESAMPLES = 2000
FEWEST_UNITS = 5
"""A figure from fewer groups or rows gets no interval."""

FEW_GROUPS = 20
# More units than this are first put into this many random blocks. The spread of a sum stays the same.
_BLOCKS = 2000


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval, which is NaN where there is none."""

    value: float
    low: float = np.nan
    high: float = np.nan

    @property
    def clear(self) -> bool:
        return bool(self.low > 0 or self.high < 0)

    def named(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


class Bootstrap:
    """units: codes from 0, the same for rows that are drawn as one. Every figure sees the same draws."""

    def __init__(self, units: np.ndarray) -> None:
        random = np.random.default_rng(0)
        self.units = int(units.max()) + 1
        count = min(self.units, _BLOCKS)
        self._blocks = (random.permutation(self.units) % count)[units]
        # [blocks, 1 + resamples]: how often each block is drawn. The first "resample" is the rows as they are.
        draws = random.multinomial(count, np.full(count, 1 / count), RESAMPLES)
        self._draws = np.column_stack([np.ones(count), draws.T])

    def sums(self, terms: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """terms: [rows, ...], of those `rows`. Gives [1 + resamples, ...]."""
        blocks, codes = np.unique(self._blocks[rows], return_inverse=True)
        flat = terms.reshape(len(terms), -1)
        sums = np.column_stack([np.bincount(codes, term) for term in flat.T])
        draws = self._draws if len(blocks) == len(self._draws) else self._draws[blocks]
        return (draws.T @ sums).reshape(-1, *terms.shape[1:])

    def count(self, rows: np.ndarray) -> int:
        """How many different things are drawn among `rows`."""
        return int(np.count_nonzero(np.bincount(self._blocks[rows])))

    def score(self, metric: Metric, truth: np.ndarray, decided: np.ndarray, rows: np.ndarray | None = None) -> Estimate:
        rows = np.arange(len(truth)) if rows is None else rows
        scores = metric.from_sums(self.sums(metric.row_terms(truth[rows], decided[rows]), rows))
        return estimate(scores, self.count(rows[~np.isnan(truth[rows]).all(1)]))

    def difference(self, metric: Metric, truth: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> Estimate:
        """Our score minus theirs. It is given for as few as two groups, where it is too narrow."""
        first, second = (metric.from_sums(self.sums(metric.row_terms(truth, each))) for each in (ours, theirs))
        return _within(first - second, 0.025 if self.count(~np.isnan(truth).all(1)) > 1 else None)


def estimate(values: np.ndarray, units: int) -> Estimate:
    """values: [1 + resamples]. Resamples of few units spread too little, which Student's t makes up for.

    This is the expanded percentile interval of Hesterberg (2015).
    """
    return _within(values, float(special.ndtr(-_student(units))) if units >= FEWEST_UNITS else None)


def estimate_of_mean(values: np.ndarray, units: int) -> Estimate:
    """For a figure that has no bounds. Percentiles cannot leave the range of the rows, which is too narrow for few."""
    resampled = values[1:][np.isfinite(values[1:])]
    if units < FEWEST_UNITS or len(resampled) < RESAMPLES / 2:
        return Estimate(float(values[0]))
    reach = _student(units) * resampled.std()
    return Estimate(float(values[0]), float(values[0] - reach), float(values[0] + reach))


def _student(units: int) -> float:
    return float(special.stdtrit(units - 1, 0.975))


def _within(values: np.ndarray, tail: float | None) -> Estimate:
    resampled = values[1:][np.isfinite(values[1:])]
    if tail is None or len(resampled) < RESAMPLES / 2:
        return Estimate(float(values[0]))
    return Estimate(float(values[0]), *np.quantile(resampled, [tail, 1 - tail]).tolist())
