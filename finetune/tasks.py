"""What a run predicts. A task is decided once, from the training labels, and stored with the run.

Everything after it works on two arrays of [rows, outputs]: `labels`, and predictions in the same columns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from finetune.errors import UserError
from finetune.metrics import METRICS, Metric


@dataclass(frozen=True)
class Task:
    """Regression: a free number for each target."""

    name: ClassVar[str] = "regression"
    metrics: ClassVar[tuple[str, ...]] = tuple(METRICS)

    targets: list[str]
    # Whether the targets are the classes of one choice: several 0/1 columns with at most one 1 in a row.
    one_choice: bool = False

    @classmethod
    def of(cls, rows: pd.DataFrame, targets: Sequence[str]) -> "Task":
        known = np.nan_to_num(rows[list(targets)].to_numpy(float))
        exclusive = ((known == 0) | (known == 1)).all() and (known.sum(1) <= 1).all()
        return cls(list(targets), len(targets) > 1 and bool(exclusive))

    @staticmethod
    def restore(stored: Mapping[str, Any]) -> "Task":
        return Task(**{key: value for key, value in stored.items() if key != "name"})

    def stored(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @property
    def outputs(self) -> list[str]:
        """A name for each number that a model gives for a row."""
        return self.targets

    @property
    def oof_columns(self) -> list[str]:
        return [f"pred_{name}" for name in self.outputs]

    def labels(self, rows: pd.DataFrame) -> np.ndarray:
        """[rows, outputs], with NaN where there is none."""
        return rows[self.targets].to_numpy(float)

    def test_labels(self, test: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray | None:
        """None unless there are some. A column of one filler, -1 or out of the training range, has none."""
        if not all(name in test for name in self.targets):
            return None
        found, known = test[self.targets], rows[self.targets]
        outside = (found.max() < known.min()) | (found.min() > known.max())
        hidden = (found.nunique() == 1) & ((found.max() == -1) | (outside & (len(found) > 1)))
        labels = self.labels(found.assign(**dict.fromkeys(map(str, hidden.index[hidden]), np.nan)))
        return None if np.isnan(labels).all() else labels

    def predictions(self, oof: pd.DataFrame) -> np.ndarray:
        return oof[self.oof_columns].to_numpy(float)

    def columns(self, predictions: np.ndarray) -> dict[str, Any]:
        """What follows the id in submission.csv and in the output of `predict`."""
        return dict(zip(self.outputs, np.asarray(predictions, float).T, strict=True))

    def metric(self, name: str) -> Metric:
        if name not in self.metrics:
            raise UserError(f"metric={name} cannot score task={self.name}. Choose from {', '.join(self.metrics)}.")
        return replace(METRICS[name], one_choice=self.one_choice)

    def check(self, rows: pd.DataFrame, metric: str) -> None:
        self.metric(metric).check_labels(self.labels(rows), self.outputs)

    def baseline(self, metric: Metric, truth: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """What needs no text: for each row, the mean label of the rows outside its fold, as the metric sees it."""
        numbers, codes = np.unique(folds, return_inverse=True)
        cells = np.stack([np.nan_to_num(truth), ~np.isnan(truth)], axis=-1)
        inside = np.zeros((len(numbers), *cells.shape[1:]))
        np.add.at(inside, codes, cells)
        outside = inside.sum(0) - inside
        with np.errstate(invalid="ignore"):
            return metric.seen(truth, (outside[..., 0] / outside[..., 1])[codes])

    def summarise(self, name: str, truth: np.ndarray, predictions: np.ndarray, folds: np.ndarray) -> dict[str, Any]:
        """The scores of out-of-fold predictions. Rows in fold -1, and rows not predicted yet, are not scored."""
        metric, scored = self.metric(name), (folds >= 0) & ~np.isnan(predictions).any(1)
        baseline = self.baseline(metric, truth, folds)[scored]
        truth, predictions, folds = truth[scored], predictions[scored], folds[scored]
        decided = metric.decide(truth, predictions, folds)
        kind = "choices" if metric.scores == "choices" else "numbers"
        others = [self.metric(each) for each in self.metrics if each != name and METRICS[each].scores == kind]
        summary = {
            "cv": metric.score_decided(truth, decided),
            "folds": {str(k): metric.score_fold(truth[folds == k], predictions[folds == k]) for k in np.unique(folds)},
            "targets": dict(zip(self.outputs, metric.per_target(truth, decided).tolist(), strict=True)),
            "baseline": metric.score_decided(truth, baseline),
            "others": {each.name: each.score_decided(truth, predictions) for each in others},
        }
        return summary | ({"thresholds": thresholds} if (thresholds := metric.fit(truth, predictions)) else {})
