"""How sure a difference between two runs is: both are scored on the same resamples of the groups."""

from dataclasses import dataclass

import numpy as np

from finetune import metrics
from finetune.report.comparison import Comparison, Entry, predicted

RESAMPLES = 2000
# More units than this are first put into this many random blocks. The spread of a sum stays the same.
_BLOCKS = 2000


@dataclass(frozen=True)
class Difference:
    """A run's score minus the best run's, on the rows that both predict, with its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def clear(self) -> bool:
        return self.low > 0 or self.high < 0


class Bootstrap:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        random = np.random.default_rng(0)
        units = int(comparison.units.max()) + 1
        count = min(units, _BLOCKS)
        self.blocks = (random.permutation(units) % count)[comparison.units]
        # [resamples, blocks]: how often each block is drawn.
        self.draws = random.multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(float)

    def difference(self, entry: Entry, best: Entry) -> Difference:
        truth = predicted(self.comparison.truth, entry.decided, best.decided)
        differences = self._scores(truth, entry.decided) - self._scores(truth, best.decided)
        value, resampled = differences[0], differences[1:][np.isfinite(differences[1:])]
        if len(resampled) < RESAMPLES / 2 or len(np.unique(self.blocks[~np.isnan(truth).all(1)])) < 2:
            return Difference(value, np.nan, np.nan)
        return Difference(value, *np.quantile(resampled, [0.025, 0.975]))

    def _scores(self, truth: np.ndarray, decided: np.ndarray) -> np.ndarray:
        """The score on the rows as they are, then on each resample."""
        terms = metrics.row_terms(self.comparison.metric, truth, decided, self.comparison.one_choice)
        sums = np.column_stack([np.bincount(self.blocks, term) for term in terms.reshape(len(terms), -1).T])
        totals = np.vstack([sums.sum(0), self.draws @ sums])
        return metrics.from_sums(self.comparison.metric, totals.reshape(-1, *terms.shape[1:]))
