"""Runs lined up on the same rows and ranked."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from finetune.errors import UserError, suggest
from finetune.metrics import Metric
from finetune.reporting.bootstrap import Bootstrap, Estimate
from finetune.reporting.scored import Scored, units_of
from finetune.runs.oof import other_labels, places_of
from finetune.runs.run import Run


@dataclass
class Entry:
    """One run's out-of-fold predictions, [rows, targets] in the comparison's order, NaN where it has none."""

    run: Run
    name: str
    predictions: np.ndarray
    # As the metric sees them: grades, for qwk.
    decided: np.ndarray
    notes: list[str] = field(default_factory=list)
    # Whether it predicts every row. Only such runs have a rank.
    whole: bool = True
    score: float = np.nan


@dataclass
class Comparison:
    metric: Metric
    # The run whose scored rows, labels, folds and texts the others are matched to.
    reference: Run
    rows: pd.DataFrame
    baseline: np.ndarray
    group: str | None
    entries: list[Entry] = field(default_factory=list)
    left_out: list[tuple[Run, str]] = field(default_factory=list)

    @property
    def targets(self) -> list[str]:
        return self.reference.task.outputs

    @cached_property
    def truth(self) -> np.ndarray:
        return self.reference.task.labels(self.rows)

    @cached_property
    def bootstrap(self) -> Bootstrap:
        """Of all rows, and of any groups however few. The best run's own is usually just that."""
        best = self.best
        same = len(best.rows) == len(self.rows) and (best.by_groups if self.group else best.by_rows)
        return same or Bootstrap(units_of(self.rows, self.reference.data, self.group))

    def difference(self, entry: Entry) -> Estimate:
        """A run's score minus the best run's, on the rows that both predict."""
        best = self.entries[0].decided
        return self.bootstrap.difference(self.metric, predicted(self.truth, entry.decided, best), entry.decided, best)

    @cached_property
    def best_rows(self) -> np.ndarray:
        """Those that the best run predicts."""
        return np.flatnonzero(~np.isnan(self.entries[0].predictions).any(1))

    @cached_property
    def best(self) -> Scored:
        entry, task, done = self.entries[0], self.reference.task, self.best_rows
        rows, truth, predictions = (
            self.rows.take(done).reset_index(drop=True),
            self.truth[done],
            entry.predictions[done],
        )
        found = Scored(
            task, self.metric, self.reference.data, rows, self.group, truth, predictions, entry.decided[done]
        )
        if self.metric.scores == "grades":
            found.grades = found.decided
        elif task.gives_grades:
            found.grades = task.metric("qwk").decide(truth, predictions, rows["fold"].to_numpy())
        if task.gives_grades:
            found.thresholds = task.thresholds(self.metric, truth, predictions)
        return found

    def score(self, decided: np.ndarray, rows: np.ndarray | slice = slice(None)) -> float:
        """The score on those of `rows` that are predicted."""
        decided = decided[rows]
        return self.metric.score_decided(predicted(self.truth[rows], decided), decided)

    def score_fold(self, predictions: np.ndarray, rows: np.ndarray) -> float:
        rows = rows[~np.isnan(predictions[rows]).any(1)]
        return self.metric.score_fold(self.truth[rows], predictions[rows])


def predicted(truth: np.ndarray, *predictions: np.ndarray) -> np.ndarray:
    """The labels, masked where any of `predictions` has none."""
    return np.where(np.isnan(sum(predictions)), np.nan, truth)


def compare(runs: list[Run], metric: str | None, group: str | None) -> Comparison:
    """Rank the runs that can be compared, best first, and say why each other one cannot be."""
    scored, left_out = [], []
    for run in runs:
        try:
            if np.isnan(run.task.predictions(run.require_oof())).all():
                raise UserError(f"{run} has no predictions yet.")
            scored.append(run)
        except UserError as error:
            left_out.append((run, str(error)))
    if not scored:
        raise UserError(f"There is nothing to report on. {left_out[0][1]}")
    reference = _reference(scored, group)
    rows, task = reference.rows, reference.task
    chosen = task.metric(metric or reference.metric)
    truth, folds = task.labels(rows), rows["fold"].to_numpy()
    task.check(truth, chosen.name)
    group = group or reference.config["cv"].get("group")
    if group and group not in rows:
        raise UserError(f'group: {reference} did not keep a column "{group}". {suggest(group, rows.columns)}')
    baseline = task.baseline(chosen, truth, folds)[folds >= 0]
    comparison = Comparison(chosen, reference, rows[folds >= 0].reset_index(drop=True), baseline, group, [], left_out)
    for run in scored:
        try:
            comparison.entries.append(_line_up(run, comparison))
        except UserError as error:
            if run is reference:
                raise
            left_out.append((run, str(error)))
    comparison.entries.sort(key=lambda entry: (not entry.whole, chosen.as_loss(entry.score)))
    if len({entry.run.path.name for entry in comparison.entries}) == len(comparison.entries):
        comparison.entries = [replace(entry, name=entry.run.path.name) for entry in comparison.entries]
    return comparison


def _reference(runs: list[Run], group: str | None) -> Run:
    """A run on the data that most were made on: one that is whole and has texts and groups, if there is one."""
    tables = {run: (int((run.require_oof()["fold"] >= 0).sum()), frozenset(run.task.outputs)) for run in runs}
    votes = Counter(tables.values())

    def fitness(run: Run) -> tuple[int, ...]:
        has_groups = group in run.rows if group else bool(run.config["cv"].get("group"))
        return votes[tables[run]], tables[run][0], has_groups, not run.foreign, run.complete

    return max(runs, key=fitness)


def _line_up(run: Run, comparison: Comparison) -> Entry:
    reference, targets, truth = comparison.reference, comparison.targets, comparison.truth
    apart = "Report on it separately."
    if missing := [target for target in targets if target not in run.task.outputs]:
        raise UserError(f'{run} does not predict "{missing[0]}", as {reference} does. {apart}')
    oof = run.require_oof()
    oof = oof[oof["fold"] >= 0]
    places = places_of(comparison.rows[reference.data.id_column], oof, run.data.id_column, f"The oof.csv of {run}")
    shared = places >= 0
    if not shared.any() or other_labels(reference.task.labels(oof)[places[shared]], truth[shared]).any():
        raise UserError(f"{run} has other {'labels' if shared.any() else 'ids'} than {reference}. {apart}")
    predictions = np.where(shared[:, None], reference.task.predictions(oof)[places], np.nan)
    folds, done = oof["fold"].to_numpy()[places], ~np.isnan(predictions).any(1)
    predictions[~done] = np.nan
    decided = predictions.copy()
    decided[done] = comparison.metric.decide(truth[done], predictions[done], folds[done])
    whole = bool((done | np.isnan(truth).all(1)).all())
    notes = {
        f"{'incomplete: ' * (not run.complete)}only {done.sum():,} of the {len(truth):,} rows": not whole,
        f"{len(oof) - shared.sum():,} further rows are not compared": len(oof) > shared.sum(),
        "other folds": (folds != comparison.rows["fold"].to_numpy())[shared].any(),
        "chosen on validation, so optimistic": run.selected_on_validation,
        f"made for {run.metric}": not run.foreign and run.metric != comparison.metric.name,
    }
    found = [note for note, applies in notes.items() if applies]
    return Entry(run, str(run), predictions, decided, found, whole, comparison.score(decided))
