"""Whether a run agrees with people as well as they agree with each other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from finetune.errors import UserError, suggest
from finetune.metrics import METRICS
from finetune.reporting.bootstrap import estimate
from finetune.reporting.rendering import Cell, Table, counted, figure, heading
from finetune.reporting.scored import Scored
from finetune.tasks import Classes, Task

MOST_RATERS = 20
# Ratings on a scale of more steps, or of uneven ones, are measurements, which seldom agree exactly.
_MOST_LEVELS = 15


@dataclass(frozen=True)
class _Measure:
    name: str
    # Two people's ratings of some rows -> [rows, terms], the first a count. Their sums, [..., terms] -> a score.
    terms: Callable[[np.ndarray, np.ndarray], np.ndarray]
    from_sums: Callable[[np.ndarray], np.ndarray]
    higher_is_better: bool = True


def rater_columns(task: Task, names: Sequence[str]) -> dict[str, list[str]]:
    """The columns that rate each target. With several targets, a column's name says which."""
    if isinstance(task, Classes) or len(task.targets) == 1:
        found = {task.targets[0] if len(task.targets) == 1 else "class": list(names)} if names else {}
    else:
        found = {}
        for name in names:
            if not (fitting := [target for target in task.targets if target.casefold() in name.casefold()]):
                raise UserError(
                    f'raters: the run has several targets, and "{name}" does not say which it rates. Put that in each '
                    f"column's name, as in 'raters=[{task.targets[0]}_1,{task.targets[0]}_2]'."
                )
            found.setdefault(max(fitting, key=len), []).append(name)
    for target, columns in found.items():
        if not 2 <= len(columns) <= MOST_RATERS:
            raise UserError(f'raters: "{target}" has {len(columns)} of the columns. Name 2 to {MOST_RATERS} for it.')
    return found


def agreement(scored: Scored, ratings: pd.DataFrame) -> pd.DataFrame:
    """A row for each target and measure, on the rows that two people or more have rated."""
    records = []
    for target, columns in rater_columns(scored.task, list(ratings.columns)).items():
        people, model = _as_numbers(scored, ratings[columns], target)
        rows = np.flatnonzero((~np.isnan(people)).sum(1) >= 2)
        if not len(rows):
            raise UserError(f"raters: no scored row has two ratings among {', '.join(columns)}. Add some such rows.")
        people, model, units = people[rows].T, model[rows], scored.bootstrap.count(rows)
        for measure in _measures(scored.task, people):
            human = _mean_over(list(combinations(people, 2)), measure, scored, rows)
            ours = _mean_over([(each, model) for each in people], measure, scored, rows)
            gap = estimate(ours - human, units)
            verdict = ("better" if (gap.value > 0) == measure.higher_is_better else "worse") if gap.clear else "unclear"
            figures = estimate(human, units).named("human") | estimate(ours, units).named("model") | gap.named("gap")
            records.append(
                {"target": target, "measure": measure.name, "rows": len(rows), **figures, "model_is": verdict}
            )
    return pd.DataFrame(records)


def agreement_table(frame: pd.DataFrame) -> Table:
    words = {"unclear": "no clear difference", "better": "the model is better", "worse": "people are better"}
    rows = [
        [
            Cell(record["target"]),
            Cell(record["measure"]),
            counted(record["rows"]),
            *(
                figure(record, name, sign, record["human"])
                for name, sign in (("human", ""), ("model", ""), ("gap", "+"))
            ),
            Cell(words[record["model_is"]], "quiet" * (record["model_is"] == "unclear")),
        ]
        for record in frame.to_dict("records")
    ]
    figures = ["rows", "rater with rater", "model with rater", "difference"]
    return Table([*heading(["", "measure"], figures), Cell("")], rows)


def _as_numbers(scored: Scored, ratings: pd.DataFrame, target: str) -> tuple[np.ndarray, np.ndarray]:
    """[rows, raters] with NaN for no rating, and the model's [rows]. A class is its place among the run's."""
    task = scored.task
    if not isinstance(task, Classes):
        model, people = scored.given[:, task.targets.index(target)], ratings.to_numpy(float)
        if task.compares and (wrong := abs(people - 0.5) > 0.5).any():
            row, column = np.argwhere(wrong)[0].tolist()
            raise UserError(
                f'raters: "{ratings.columns[column]}" is {people[row, column]:g} for the id "{scored.ids[row]}". Use 1 '
                "where the first text wins, 0 where the second does, and 0.5 for a tie."
            )
        return people, (np.sign(model - 0.5) + 1) / 2 if task.compares else model
    found = []
    for name, cells in ratings.items():
        places = pd.Index(task.names).get_indexer(pd.Index(cells))
        if (wrong := (places < 0) & (cells != "").to_numpy()).any():
            value, row = cells.iloc[wrong.argmax()], scored.ids[int(wrong.argmax())]
            raise UserError(
                f'raters: "{name}" is "{value}" for the id "{row}", which is no class. {suggest(value, task.names)}'
            )
        found.append(np.where(places < 0, np.nan, places))
    return np.column_stack(found), scored.predictions.argmax(1).astype(float)


def _mean_over(pairs: list[tuple[np.ndarray, np.ndarray]], measure: _Measure, scored: Scored, rows: np.ndarray) -> Any:
    """[1 + resamples]. A pair counts by the rows that both have rated."""
    total, weights = np.zeros(1), np.zeros(1)
    with np.errstate(invalid="ignore", divide="ignore"):
        for first, second in pairs:
            if (both := ~np.isnan(first + second)).any():
                sums = scored.bootstrap.sums(measure.terms(first[both], second[both]), rows[both])
                scores = measure.from_sums(sums)
                counts = sums[:, 0] * np.isfinite(scores)
                total, weights = total + np.nan_to_num(scores) * counts, weights + counts
        return total / weights


def _measures(task: Task, people: np.ndarray) -> Iterator[_Measure]:
    if isinstance(task, Classes):
        yield _Measure("kappa", partial(_choices, classes=len(task.names)), _cohens_kappa)
        yield _Measure("exact", partial(_choices, classes=0), _share)
        return
    yield from map(_of_metric, ["qwk"] if task.compares else ["qwk", "pearson", "rmse"])
    levels = np.unique(people[~np.isnan(people)])
    step = 0.5 if task.compares else np.diff(levels).min(initial=np.ptp(levels) or 1)
    places = (levels - levels[0]) / step
    if places[-1] < _MOST_LEVELS and np.allclose(places, places.round()):
        yield _Measure("exact", partial(_near, origin=levels[0], step=step, most=0), _share)
        if places[-1] > 2:
            yield _Measure("within one level", partial(_near, origin=levels[0], step=step, most=1), _share)


def _near(first: np.ndarray, second: np.ndarray, origin: float, step: float, most: int) -> np.ndarray:
    """A count, and whether the two are within so many steps. The scale goes on past the levels that people used."""
    one, other = (np.round((each - origin) / step) for each in (first, second))
    return np.column_stack([np.ones(len(one)), abs(one - other) <= most])


def _of_metric(name: str) -> _Measure:
    metric = METRICS[name]
    return _Measure(
        name,
        lambda first, second: metric.row_terms(first[:, None], second[:, None])[:, 0],
        lambda sums: metric.from_sums(sums[:, None]),
        metric.higher_is_better,
    )


def _choices(first: np.ndarray, second: np.ndarray, classes: int) -> np.ndarray:
    """A count, whether the two agree, and which of so many classes each chose."""
    chosen = [each[:, None] == np.arange(classes) for each in (first, second)]
    return np.column_stack([np.ones(len(first), bool), first == second, *chosen])


def _share(sums: np.ndarray) -> np.ndarray:
    return sums[:, 1] / sums[:, 0]


def _cohens_kappa(sums: np.ndarray) -> np.ndarray:
    shares = sums[:, 1:] / sums[:, :1]
    chance = np.multiply(*np.split(shares[:, 1:], 2, axis=1)).sum(1)
    return np.where(chance < 1, (shares[:, 0] - chance) / (1 - chance), np.nan)
