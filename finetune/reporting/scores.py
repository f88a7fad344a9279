"""The report's tables of scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd

from finetune.reporting.bootstrap import Estimate
from finetune.reporting.comparison import Comparison, Entry, predicted
from finetune.reporting.rendering import Cell, Table, number
from finetune.reporting.scored import fifths, main_text, rows_by_value

MOST_SLICES = 60
MOST_RUNS_ACROSS = 6
MOST_CORRELATED = 20


@dataclass(frozen=True)
class Place:
    """A line of the ranking."""

    rank: str
    entry: Entry
    difference: Estimate | None
    test: float | None
    seconds: float | None


def ranking(comparison: Comparison) -> list[Place]:
    best, places = comparison.entries[0], []
    for rank, entry in enumerate(comparison.entries, 1):
        record = {} if entry.run.foreign else entry.run.metrics
        difference = comparison.difference(entry) if entry is not best else None
        test = record.get("test") if entry.run.metric == comparison.metric.name else None
        places.append(Place(str(rank) if entry.whole else "–", entry, difference, test, record.get("seconds")))
    return places


def by_target(comparison: Comparison) -> Table | None:
    if len(comparison.targets) < 2:
        return None
    scores = [
        comparison.metric.per_target(predicted(comparison.truth, decided), decided)
        for decided in (*(entry.decided for entry in comparison.entries), comparison.baseline)
    ]
    counts = (~np.isnan(comparison.truth)).sum(0).tolist()
    return _score_table(
        comparison, comparison.entries, dict(zip(comparison.targets, counts, strict=True)), scores, own_scales=True
    )


def by_fold(comparison: Comparison) -> Table:
    slices = rows_by_value(comparison.rows["fold"])
    note = f"The first {MOST_SLICES} of {len(slices):,} folds." if len(slices) > MOST_SLICES else ""
    return _by_slice(
        comparison, {f"fold {fold}": rows for fold, rows in islice(slices.items(), MOST_SLICES)}, note, alone=True
    )


def by_group(comparison: Comparison) -> Table | None:
    if comparison.group in (None, "fold"):
        return None
    slices = rows_by_value(comparison.rows[comparison.group])
    largest = sorted(slices, key=lambda group: -len(slices[group]))[:MOST_SLICES]
    best = comparison.entries[0].decided
    largest.sort(key=lambda group: comparison.metric.as_loss(comparison.score(best, slices[group])))
    note = f"The largest {len(largest)} of {len(slices):,} groups." if len(largest) < len(slices) else ""
    return _by_slice(comparison, {str(group): slices[group] for group in reversed(largest)}, note)


def by_length(comparison: Comparison) -> Table | None:
    if not (column := main_text(comparison.rows, comparison.reference.data)):
        return None
    lengths = comparison.rows[column].str.len().to_numpy()
    slices = {
        f"{lengths[rows].min():,} to {lengths[rows].max():,}": rows for rows in rows_by_value(fifths(lengths)).values()
    }
    return _by_slice(comparison, slices)


def error_correlation(comparison: Comparison) -> Table | None:
    """Pearson's correlation of two runs' errors, averaged over the targets."""
    entries = [entry for entry in comparison.entries if entry.whole][:MOST_CORRELATED]
    if len(entries) < 2:
        return None
    total = np.zeros((len(entries), len(entries)))
    for column, labels in enumerate(comparison.truth.T):
        errors = np.array([(entry.predictions[:, column] - labels)[~np.isnan(labels)] for entry in entries])
        with np.errstate(invalid="ignore", divide="ignore"):
            total += (np.corrcoef(errors) if errors.shape[1] > 1 else np.nan) / len(comparison.targets)
    pairs = np.nan_to_num(total, nan=1)[~np.eye(len(entries), dtype=bool)]
    shades = np.nan_to_num(5 * (pairs.max() - total) / max(np.ptp(pairs), 0.05)).round().astype(int)
    texts = np.where(np.isnan(total), "–", np.char.mod("%.3f" if len(entries) <= 12 else "%.2f", total))
    np.fill_diagonal(texts, "")
    np.fill_diagonal(shades, 0)
    rows = [
        [
            Cell(f"{rank}. {entry.name}"),
            *(Cell(str(text), f"number h{shade}") for text, shade in zip(*line, strict=True)),
        ]
        for rank, (entry, *line) in enumerate(zip(entries, texts, shades, strict=True), 1)
    ]
    note = f"The best {len(entries)} runs." if sum(entry.whole for entry in comparison.entries) > len(entries) else ""
    return Table([Cell(""), *(Cell(str(rank + 1), "number") for rank in range(len(entries)))], rows, note)


def _by_slice(comparison: Comparison, slices: Mapping[str, np.ndarray], note: str = "", alone: bool = False) -> Table:
    """A row for each run or, where the slices are many or have long names, a column for each of the best runs."""
    wide = len(slices) > 10 or sum(map(len, slices)) > 120
    entries = comparison.entries[:MOST_RUNS_ACROSS] if wide else comparison.entries
    # A fold is scored `alone`, as its run scored it.
    scorers = [
        partial(comparison.score_fold, each.predictions) if alone else partial(comparison.score, each.decided)
        for each in entries
    ]
    scorers.append(partial(comparison.score, comparison.baseline))
    scores = [np.array([score(rows) for rows in slices.values()]) for score in scorers]
    table = _score_table(comparison, entries, {name: len(rows) for name, rows in slices.items()}, scores)
    note += f" The best {len(entries)} runs." * (len(entries) < len(comparison.entries))
    table = Table(table.header, table.rows, note.strip())
    return table.turned() if wide else table


def _score_table(
    comparison: Comparison,
    entries: Sequence[Entry],
    counts: Mapping[str, int],
    scores: Sequence[np.ndarray],
    *,
    own_scales: bool = False,
) -> Table:
    """`scores` has one array for each entry, then the baseline's. Each column's best whole run is marked."""
    runs = pd.DataFrame(np.array(scores[:-1])[[entry.whole for entry in entries]])
    best = (runs.max() if comparison.metric.higher_is_better else runs.min()).to_numpy()
    likes = scores[0] if own_scales else np.full(len(counts), comparison.entries[0].score)

    def cells(values: np.ndarray, style: str = "") -> list[Cell]:
        marked = (values == best) & (len(runs) > 1)
        styles = [f"number {style or 'best' * bool(mark)}".strip() for mark in marked]
        return [Cell(number(value, like=like), each) for value, like, each in zip(values, likes, styles, strict=True)]

    rows = [
        [Cell("rows", "quiet"), *(Cell(f"{count:,}", "number quiet") for count in counts.values())],
        [Cell(comparison.reference.task.baseline_name, "quiet"), *cells(scores[-1], "quiet")],
    ]
    for entry, values in zip(entries, scores, strict=False):
        style = "" if entry.whole else "quiet"
        rows.append([Cell(entry.name + " (partial)" * (not entry.whole), style), *cells(values, style)])
    return Table([Cell(""), *(Cell(name, "number") for name in counts)], rows)
