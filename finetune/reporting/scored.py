"""One run's predictions of labelled rows that it never saw: out of fold in a report, or new in an evaluation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.metrics import Metric, Thresholds
from finetune.reporting.bootstrap import FEW_GROUPS, FEWEST_UNITS, RESAMPLES, Bootstrap, Estimate
from finetune.tables.folds import unit_codes
from finetune.tasks import Task
from finetune.trust.intervals import HeldOut, text_lengths


@dataclass
class Scored:
    """The arrays are [rows, outputs]. `rows` has the id, and any texts and groups."""

    task: Task
    metric: Metric
    data: Data
    rows: pd.DataFrame
    group: str | None
    truth: np.ndarray
    predictions: np.ndarray
    # As the metric sees them.
    decided: np.ndarray
    # Where the run is used to give grades: those, and where it cuts new predictions.
    grades: np.ndarray | None = None
    thresholds: list[Thresholds] | None = None

    @property
    def given(self) -> np.ndarray:
        """What a user of the run gets."""
        return self.predictions if self.grades is None else self.grades

    @property
    def ids(self) -> pd.Index:
        return pd.Index(self.rows[self.data.id_column])

    @cached_property
    def by_rows(self) -> Bootstrap:
        return Bootstrap(units_of(self.rows, self.data, None))

    @cached_property
    def by_groups(self) -> Bootstrap | None:
        """None unless there are enough of them."""
        units = units_of(self.rows, self.data, self.group) if self.group else np.zeros(1, int)
        return Bootstrap(units) if units.max() + 1 >= FEWEST_UNITS else None

    @property
    def bootstrap(self) -> Bootstrap:
        return self.by_groups or self.by_rows

    @cached_property
    def score(self) -> Estimate:
        return self.bootstrap.score(self.metric, self.truth, self.decided)

    @property
    def resampling(self) -> str:
        """Where the score's interval comes from."""
        opening = f"The 95% interval is from {RESAMPLES:,} resamples of the"
        if self.by_groups:
            rough = " With so few groups it is rough." if self.bootstrap.units < FEW_GROUPS else ""
            return f'{opening} {self.bootstrap.units:,} groups in "{self.group}".{rough}'
        few = f' "{self.group}" has too few groups to resample, so it does not allow for new groups.'
        return f"{opening} rows.{few if self.group else ''}"

    @cached_property
    def held_out(self) -> HeldOut:
        folds = self.rows["fold"].to_numpy() if "fold" in self.rows else np.zeros(len(self.rows))
        return HeldOut(self.truth, self.predictions, text_lengths(self.rows, self.data.text_columns), folds)

    @cached_property
    def spreads(self) -> np.ndarray:
        """[outputs]: the labels' standard deviations, or 1."""
        spreads = pd.DataFrame(self.truth).std().to_numpy()
        return np.where(spreads > 0, spreads, 1)


def units_of(rows: pd.DataFrame, data: Data, group: str | None) -> np.ndarray:
    """Codes from 0 for what is sampled as one: a group, a set of duplicate texts, or a row."""
    return unit_codes(rows, data, group) if group or data.text_columns else np.arange(len(rows))


def main_text(rows: pd.DataFrame, data: Data) -> str | None:
    """The text column that varies most: the answer, not the prompt that many rows share."""
    return max(data.text_columns, key=lambda name: rows[name].iloc[:10_000].nunique(), default=None)


def fifths(values: np.ndarray) -> np.ndarray:
    """From 0 to 4. Equal values stay together."""
    return np.searchsorted(np.quantile(values, [0.2, 0.4, 0.6, 0.8]), values)


def rows_by_value(values: "pd.Series | np.ndarray") -> dict[object, np.ndarray]:
    codes, names = pd.factorize(values, sort=True)
    rows = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(zip(names, rows, strict=True))
