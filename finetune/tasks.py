"""What a run predicts. A task is decided once, from the training labels, and stored with the run.

Everything after it works on two arrays of [rows, outputs]: `labels`, and predictions in the same columns.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.errors import UserError, suggest
from finetune.metrics import METRICS, MOST_LEVELS, Metric, Thresholds, agreements, graded, halfway_thresholds

FIRST_WINS = "first_wins"
"""The target of comparisons that name none."""

_OF_NUMBERS = ("mcrmse", "rmse", "mae", "pearson", "spearman", "qwk")
# A stack's output can fall below 0. It keeps this share of its members' mean probability, and this much in any case.
_LEAST_SHARE, _LEAST_CHANCE = 0.25, 1e-6


@dataclass(frozen=True)
class Task:
    """Regression: a free number for each target."""

    name: ClassVar[str] = "regression"
    metrics: ClassVar[tuple[str, ...]] = (*_OF_NUMBERS, "log_loss", "accuracy")
    # Whether predictions are probabilities, which a blend keeps so only with positive weights that all outputs share.
    gives_chances: ClassVar[bool] = False
    # Whether submissions hold grades.
    gives_grades: ClassVar[bool] = False
    # Whether a row is two texts, which a model scores one at a time.
    compares: ClassVar[bool] = False
    baseline_name: ClassVar[str] = "predicting the mean"

    targets: list[str]
    # Whether the targets are the classes of one choice: several 0/1 columns with at most one 1 in a row.
    one_choice: bool = False

    @classmethod
    def of(cls, rows: pd.DataFrame, data: Data) -> Self:
        known = np.nan_to_num(rows[data.targets].to_numpy(float))
        exclusive = ((known == 0) | (known == 1)).all() and (known.sum(1) <= 1).all()
        return cls(list(data.targets), len(data.targets) > 1 and bool(exclusive))

    @staticmethod
    def restore(stored: Mapping[str, Any]) -> "Task":
        if stored["name"] not in TASKS:
            raise UserError(f'This version of finetune does not know the task "{stored["name"]}". Upgrade it.')
        return TASKS[stored["name"]](**{key: value for key, value in stored.items() if key != "name"})

    def stored(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @property
    def outputs(self) -> list[str]:
        """A name for each number that a model gives for a row."""
        return self.targets

    @property
    def names(self) -> list[str]:
        """What the user calls each output: a target, or a class."""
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
        hidden = [name for name in self.targets if self._is_filler(test[name], rows[name])]
        labels = self.labels(test.assign(**dict.fromkeys(hidden, np.nan)))
        hidden_block = self.gives_chances and len(self.targets) > 1 and not np.nan_to_num(labels).any()
        return None if np.isnan(labels).all() or hidden_block else labels

    def _is_filler(self, found: pd.Series, known: pd.Series) -> bool:
        outside = len(found) > 1 and not known.min() <= found.max() <= known.max()
        return found.nunique() == 1 and bool(found.max() == -1 or outside)

    def predictions(self, oof: pd.DataFrame) -> np.ndarray:
        return oof[self.oof_columns].to_numpy(float)

    def columns(self, predictions: np.ndarray, thresholds: Sequence[Thresholds] | None = None) -> dict[str, Any]:
        """What follows the id in a table of predictions. With `thresholds`, that is grades."""
        return self.typed(graded(predictions, thresholds) if thresholds else predictions, thresholds)

    def typed(self, values: np.ndarray, thresholds: Sequence[Thresholds] | None = None) -> dict[str, np.ndarray]:
        """Each output's column. Grades are whole numbers where all the labels were."""
        columns = list(np.asarray(values, float).T)
        for place, each in enumerate(thresholds or ()):
            if all(float(grade).is_integer() for grade in each["grades"]):
                columns[place] = columns[place].astype(np.int64)
        return dict(zip(self.outputs, columns, strict=True))

    def possible(self, predictions: np.ndarray, members: np.ndarray) -> np.ndarray:
        """A stack's predictions, within what this task allows. members: [members, rows, outputs], its inputs."""
        return predictions

    def mirrored(self, values: np.ndarray, traded: Sequence[str] = ()) -> np.ndarray:
        """Labels or predictions for the rows with their two texts in the other order."""
        return values[:, self.order_when_swapped(traded)]

    def order_when_swapped(self, traded: Sequence[str]) -> list[int]:
        """`traded` is data.swap_targets: none, or two outputs that change places."""
        order = list(range(len(self.outputs)))
        if traded:
            first, second = (self._place_of(name) for name in traded)
            order[first], order[second] = second, first
        return order

    def _place_of(self, name: str) -> int:
        if name not in self.names:
            raise UserError(f'data.swap_targets: "{name}" is not a target or a class. {suggest(name, self.names)}')
        return self.names.index(name)

    def metric(self, name: str) -> Metric:
        if name not in self.metrics:
            raise UserError(f"metric={name} cannot score task={self.name}. Choose from {', '.join(self.metrics)}.")
        return replace(METRICS[name], one_choice=self.one_choice)

    def related_metrics(self, name: str) -> list[Metric]:
        """The others that are defined for the same labels, and need no thresholds."""
        kin = ("choices", "classes") if METRICS[name].scores in ("choices", "classes") else ("numbers",)
        return [self.metric(each) for each in self.metrics if each != name and METRICS[each].scores in kin]

    def check(self, labels: np.ndarray, metric: str) -> None:
        """Refuse labels that this task, or the metric, is not defined for."""
        self.metric(metric).check_labels(labels, self.outputs)

    def remarks(self, rows: pd.DataFrame, test: pd.DataFrame | None) -> Iterator[str]:
        """What a user should know of the labels before a run starts."""
        yield from ()

    def unseen_labels(self, test: pd.DataFrame) -> Iterator[str]:
        """What a user should know of labels that training never had."""
        yield from ()

    def baseline(self, metric: Metric, truth: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """What needs no text: for each row, the mean label of the rows outside its fold, as the metric sees it."""
        numbers, codes = np.unique(folds, return_inverse=True)
        cells = np.stack([np.nan_to_num(truth), ~np.isnan(truth)], axis=-1)
        inside = np.zeros((len(numbers), *cells.shape[1:]))
        np.add.at(inside, codes, cells)
        outside = inside.sum(0) - inside
        with np.errstate(invalid="ignore"):
            return metric.seen(truth, (outside[..., 0] / outside[..., 1])[codes])

    def thresholds(self, metric: Metric, truth: np.ndarray, predictions: np.ndarray) -> list[Thresholds] | None:
        """Where new predictions become grades, from held-out ones."""
        return (METRICS["qwk"] if self.gives_grades else metric).fit(truth, predictions)

    @property
    def plain_thresholds(self) -> list[Thresholds] | None:
        """Those that need no held-out predictions."""
        return None

    def summarise(self, name: str, truth: np.ndarray, predictions: np.ndarray, folds: np.ndarray) -> dict[str, Any]:
        """The scores of out-of-fold predictions. Rows in fold -1, and rows not predicted yet, are not scored."""
        metric, scored = self.metric(name), (folds >= 0) & ~np.isnan(predictions).any(1)
        baseline = self.baseline(metric, truth, folds)[scored]
        truth, predictions, folds = truth[scored], predictions[scored], folds[scored]
        decided = metric.decide(truth, predictions, folds)
        summary = {
            "cv": metric.score_decided(truth, decided),
            "folds": {str(k): metric.score_fold(truth[folds == k], predictions[folds == k]) for k in np.unique(folds)},
            "targets": dict(zip(self.outputs, metric.per_target(truth, decided).tolist(), strict=True)),
            "baseline": metric.score_decided(truth, baseline),
            "others": {each.name: each.score_decided(truth, predictions) for each in self.related_metrics(name)},
        }
        return summary | ({"thresholds": cuts} if (cuts := self.thresholds(metric, truth, predictions)) else {})


@dataclass(frozen=True)
class Grades(Task):
    """Ordered levels. A model gives a number, and thresholds from the out-of-fold rows make it a grade."""

    name = "grades"
    metrics = _OF_NUMBERS
    gives_grades = True

    # Each target's grades with cuts halfway between them, for a run that has no out-of-fold rows.
    halfway: list[Thresholds] = field(default_factory=list)

    @classmethod
    def of(cls, rows: pd.DataFrame, data: Data) -> Self:
        rows = rows[rows[data.weight] > 0] if data.weight else rows
        return cls(
            list(data.targets), halfway=[halfway_thresholds(each) for each in rows[data.targets].to_numpy(float).T]
        )

    @property
    def plain_thresholds(self) -> list[Thresholds]:
        return self.halfway

    def labels(self, rows: pd.DataFrame) -> np.ndarray:
        """A value that only rows of weight 0 have is no grade."""
        columns = zip(super().labels(rows).T, self.halfway, strict=True)
        return np.column_stack([np.where(np.isin(column, each["grades"]), column, np.nan) for column, each in columns])

    def test_labels(self, test: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray | None:
        return Task(self.targets).test_labels(test, rows)

    def check(self, labels: np.ndarray, metric: str) -> None:
        self.metric(metric)
        for target, each in zip(self.targets, self.halfway, strict=True):
            if not 2 <= len(each["grades"]) <= MOST_LEVELS:
                raise UserError(
                    f'task=grades needs 2 to {MOST_LEVELS} different grades, and "{target}" holds '
                    f"{len(each['grades']):,}. Round the labels, or remove task=grades to predict free numbers."
                )

    def remarks(self, rows: pd.DataFrame, test: pd.DataFrame | None) -> Iterator[str]:
        for target, each in zip(self.targets, self.halfway, strict=True):
            yield f'The grades of "{target}": {_listed([f"{grade:g}" for grade in each["grades"]])}.'

    def unseen_labels(self, test: pd.DataFrame) -> Iterator[str]:
        for target, each in zip(self.targets, self.halfway, strict=True):
            if len(new := test[target][test[target].notna() & ~test[target].isin(each["grades"])]):
                yield f'{len(new):,} labels of "{target}", such as {new.iloc[0]:g}, are not among the run\'s grades.'


@dataclass(frozen=True)
class Classes(Task):
    """One choice among classes, given as one column of names or as a column of 0/1 or soft labels for each."""

    name = "classes"
    metrics = ("log_loss", "accuracy", "f1", "auc")
    gives_chances = True
    baseline_name = "predicting the class shares"

    # With one column, its names in order.
    classes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, rows: pd.DataFrame, data: Data) -> Self:
        return cls(list(data.targets), True, list(data.classes or ()))

    @property
    def outputs(self) -> list[str]:
        return [f"{self.targets[0]}_{name}" for name in self.classes] or self.targets

    @property
    def names(self) -> list[str]:
        return self.classes or self.targets

    def labels(self, rows: pd.DataFrame) -> np.ndarray:
        """A class that training never saw is all zeros, so that every prediction of it is wrong."""
        if not self.classes:
            values = rows[self.targets].to_numpy(float)
            return np.where(np.isnan(values).all(1, keepdims=True), np.nan, np.nan_to_num(values))
        names = rows[self.targets[0]].fillna("")
        chosen = pd.Index(self.classes).get_indexer(pd.Index(names))[:, None] == np.arange(len(self.classes))
        return np.where((names == "").to_numpy()[:, None], np.nan, chosen)

    def _is_filler(self, found: pd.Series, known: pd.Series) -> bool:
        if not self.classes:
            return super()._is_filler(found, known)
        return found.nunique() == 1 and found.iloc[0] not in self.classes and (len(found) > 1 or found.iloc[0] == "-1")

    def columns(self, predictions: np.ndarray, thresholds: Sequence[Thresholds] | None = None) -> dict[str, Any]:
        if not self.classes:
            return super().columns(predictions)
        likeliest, unscored = np.array(self.classes)[predictions.argmax(1)], np.isnan(predictions).any(1)
        if unscored.any():
            likeliest = np.where(unscored, "", likeliest)
        elif all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in self.classes):
            likeliest = likeliest.astype(np.int64)
        return {self.targets[0]: likeliest, **super().columns(predictions)}

    def possible(self, predictions: np.ndarray, members: np.ndarray) -> np.ndarray:
        chances = predictions.clip(_floor(members))
        return chances / chances.sum(1, keepdims=True)

    def check(self, labels: np.ndarray, metric: str) -> None:
        self.metric(metric)
        # Shares that were rounded to two places, such as three of 0.33, pass.
        wrong = (labels < 0).any(1) | (abs(labels.sum(1) - 1) > 0.005 * labels.shape[1] + 1e-9)
        if not self.classes and wrong.any():
            raise UserError(
                f"task=classes needs labels that add up to 1, and row {wrong.argmax():,} (from 0) has "
                f"{labels[wrong.argmax()].tolist()}. Add a column for the missing class or, where several can hold "
                "at once, remove task=classes and use loss=bce."
            )

    def remarks(self, rows: pd.DataFrame, test: pd.DataFrame | None) -> Iterator[str]:
        names, labels = np.array(self.names), np.nan_to_num(self.labels(rows))
        counts = [f"{name} ({count:,.0f})" for name, count in zip(names, labels.sum(0), strict=True)]
        yield f"The classes: {_listed(counts)}."
        for fold in np.unique(folds := rows["fold"].to_numpy()):
            if fold >= 0 and len(lacking := names[(labels[folds != fold].sum(0) == 0) & labels.any(0)]):
                yield f"fold-{fold} has no row of {_listed(lacking)} to learn from, so it will miss those."
        if test is not None and self.test_labels(test, rows) is not None:
            yield from self.unseen_labels(test)

    def unseen_labels(self, test: pd.DataFrame) -> Iterator[str]:
        found = test[self.targets[0]].fillna("")
        if self.classes and (new := sorted(set(found) - {"", *self.classes})):
            yield f"Only the test rows have {_listed(new)}. Those {found.isin(new).sum():,} rows count as wrong."


@dataclass(frozen=True)
class Comparisons(Task):
    """Two texts, and the share of raters who preferred the first. A model scores each text alone."""

    name = "comparisons"
    metrics = ("accuracy", "log_loss", "auc")
    gives_chances = True
    compares = True
    baseline_name = "a coin toss"

    @classmethod
    def of(cls, rows: pd.DataFrame, data: Data) -> Self:
        return cls(list(data.targets) or [FIRST_WINS])

    def possible(self, predictions: np.ndarray, members: np.ndarray) -> np.ndarray:
        return predictions.clip(_floor(members), 1 - _floor(1 - members))

    def mirrored(self, values: np.ndarray, traded: Sequence[str] = ()) -> np.ndarray:
        return 1 - values

    def metric(self, name: str) -> Metric:
        metric = super().metric(name)
        return replace(metric, terms=agreements) if name == "accuracy" else metric

    def check(self, labels: np.ndarray, metric: str) -> None:
        if (wrong := (labels < 0) | (labels > 1)).any():
            raise UserError(
                f'task=comparisons needs the share of raters who preferred the first text, from 0 to 1, but "'
                f'{self.targets[0]}" is {labels[wrong][0]:g} in row {wrong.argmax():,} (from 0). Use 1 where the '
                "first wins, 0 where the second does, and 0.5 for a tie."
            )
        if self.metric(metric).name == "auc" and len(np.unique(labels[~np.isnan(labels)] > 0.5)) < 2:
            raise UserError("metric=auc needs pairs that the first text wins and pairs that it loses. Use accuracy.")

    def baseline(self, metric: Metric, truth: np.ndarray, folds: np.ndarray) -> np.ndarray:
        """Which text is put first says nothing, even where that is always the winner."""
        return np.full(truth.shape, 0.5)


TASKS: dict[str, type[Task]] = {each.name: each for each in (Task, Grades, Classes, Comparisons)}


def _floor(members: np.ndarray) -> np.ndarray:
    return (_LEAST_SHARE * members.sum(0) / max(len(members), 1)).clip(_LEAST_CHANCE)


def _listed(names: Sequence[str] | np.ndarray) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20:,} more" if len(names) > 20 else "")
