"""Runs lined up on the same rows and ranked, with a paired bootstrap for how sure each difference is."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from finetune.errors import UserError, suggest
from finetune.metrics import Metric
from finetune.runs.oof import other_labels, places_of
from finetune.runs.run import Run
from finetune.tables.folds import unit_codes

RESAMPLES = 2000
# More units than this are first put into this many random blocks. The spread of a sum stays the same.
_BLOCKS = 2000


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
    def units(self) -> np.ndarray:
        """Codes from 0 for what is sampled as one: a group, a set of duplicate texts, or a row."""
        if self.group or self.reference.data.text_columns:
            return unit_codes(self.rows, self.reference.data, self.group)
        return np.arange(len(self.rows))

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
        terms = self.comparison.metric.row_terms(truth, decided)
        sums = np.column_stack([np.bincount(self.blocks, term) for term in terms.reshape(len(terms), -1).T])
        totals = np.vstack([sums.sum(0), self.draws @ sums])
        return self.comparison.metric.from_sums(totals.reshape(-1, *terms.shape[1:]))
