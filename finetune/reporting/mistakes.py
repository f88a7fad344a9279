"""Where predictions and labels part: the confusion matrix, the worst-predicted rows, and labels that may be wrong."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from finetune.metrics import MOST_LEVELS
from finetune.reporting.rendering import Cell, Table, counted, heading, number
from finetune.reporting.scored import Scored, main_text
from finetune.tasks import Classes

_GLIMPSE, OPENING, LONGEST_TEXT = 70, 500, 6000
MOST_LABELS_SHOWN, MOST_DOUBTS = 25, 100
# Every run must be so far from a label that normal errors would list this share of the rows, or give another
# outcome this probability.
_BY_CHANCE, _SURE = 0.01, 0.8


@dataclass(frozen=True)
class Miss:
    """A badly predicted row. Each text is its column, its opening, more of it, and the characters left out."""

    id: str
    facts: str
    scores: Table
    texts: list[tuple[str, str, str, int]]


def confusion(scored: Scored) -> dict[str, pd.DataFrame]:
    """For each target of grades, or for the classes: the rows with each label (down) and each prediction (across)."""
    task, truth = scored.task, scored.truth
    if isinstance(task, Classes):
        known = ~np.isnan(truth).any(1)
        labels = np.where(truth.any(1), truth.argmax(1), len(task.names))[known]
        names = [*task.names, "(another class)"] if len(task.names) in labels else task.names
        return {", ".join(task.targets): _counts(labels, scored.predictions[known].argmax(1), names)}
    if scored.grades is None:
        return {}
    found = {}
    for target, labels, grades in zip(task.targets, truth.T, scored.grades.T, strict=True):
        known = ~np.isnan(labels)
        levels, codes = np.unique([labels[known], grades[known]], return_inverse=True)
        if 0 < len(levels) <= MOST_LEVELS:  # New labels may be free numbers, such as raters' means.
            true, given = codes.reshape(2, -1)
            found[target] = _counts(true, given, [f"{level:g}" for level in levels])
    return found


def _counts(labels: np.ndarray, predictions: np.ndarray, names: list[str]) -> pd.DataFrame:
    counts = np.bincount(labels * len(names) + predictions, minlength=len(names) ** 2).reshape(len(names), -1)
    return pd.DataFrame(counts, pd.Index(names, name="label"), pd.Index(names, name="predicted"))


def confusion_table(counts: pd.DataFrame) -> Table:
    """A cell's shade is its share of its label's rows."""
    values, totals = counts.to_numpy(), counts.to_numpy().sum(1)
    shown = np.sort(np.argsort(-totals, kind="stable")[:MOST_LABELS_SHOWN])
    rows = []
    for label in shown:
        shares = values[label] / max(totals[label], 1)
        cells = []
        for each in shown:
            style = f"number h{np.ceil(5 * shares[each]):.0f}{' right' if each == label else ''}"
            cells.append(Cell(f"{values[label, each]:,}" if shares[each] else "", style))
        right = Cell(f"{shares[label]:.0%}" if totals[label] else "–", "number")
        rows.append([Cell(counts.index[label]), *cells, counted(totals[label]), right])
    note = f"The commonest {MOST_LABELS_SHOWN} of {len(totals):,} labels." if len(shown) < len(totals) else ""
    return Table(heading(["label ↓  predicted →"], [*counts.columns[shown], "rows", "right"]), rows, note)


def doubtful_labels(scored: Scored, runs: Sequence[np.ndarray]) -> pd.DataFrame:
    """The labels that all of `runs`, each [rows, outputs], are far from on one side. The farthest come first."""
    task, predictions = scored.task, np.array(runs)
    errors = predictions - scored.truth
    if not task.gives_chances:
        # The median's scale, which the wrong labels themselves do not widen.
        scales = np.ma.median(np.ma.masked_invalid(np.abs(errors)), axis=1, keepdims=True).filled(1) * 1.4826
        errors /= np.maximum(scales, 0.05 * scored.spreads)
    # Of classes, it is another class that the runs must agree on.
    agreed = np.nan_to_num(errors.min(0) if isinstance(task, Classes) else np.maximum(errors.min(0), -errors.max(0)))
    least = _SURE if task.gives_chances else -special.ndtri(_BY_CHANCE / 2 / len(task.outputs))
    rows = np.flatnonzero(agreed.max(1) >= least)
    rows = rows[np.argsort(-agreed[rows].max(1), kind="stable")]
    outputs, names = agreed[rows].argmax(1), np.array(task.names)
    labels = names[scored.truth[rows].argmax(1)] if isinstance(task, Classes) else scored.truth[rows, outputs]
    said = predictions[:, rows, outputs]
    columns = {"row": rows, "output": outputs, "label": labels, "low": said.min(0), "high": said.max(0)}
    return pd.DataFrame({"id": scored.ids[rows], **columns})


def doubts_table(scored: Scored, doubts: pd.DataFrame, with_texts: bool) -> Table | None:
    task, column, rows = scored.task, main_text(scored.rows, scored.data) if with_texts else None, []
    for record in doubts[:MOST_DOUBTS].to_dict("records"):
        name, like = task.names[record["output"]], scored.spreads[record["output"]]
        if isinstance(task, Classes):
            said = " to ".join(dict.fromkeys(f"{record[end]:.0%}" for end in ("low", "high")))
            cells = [Cell(record["label"]), Cell(name), Cell(said, "number")]
        else:
            said = " to ".join(dict.fromkeys(number(record[end], like=like, fewer=2) for end in ("low", "high")))
            cells = [Cell(name), Cell(number(record["label"], like=like, fewer=2), "number"), Cell(said, "number")]
        if column:
            text = " ".join(scored.rows[column].iloc[record["row"]][:OPENING].split())
            cells.append(Cell(f"{text[:_GLIMPSE]}…" if text[_GLIMPSE:] else text, "opening"))
        rows.append([Cell(record["id"]), *cells])
    header = (
        heading(["id", "label", "predicted"], ["chance"])
        if isinstance(task, Classes)
        else heading(["id", "target"], ["label", "predicted"])
    )
    note = f"The first {MOST_DOUBTS} of {len(doubts):,}." if len(doubts) > MOST_DOUBTS else ""
    return Table([*header, Cell("text")] if column else header, rows, note) if rows else None


def worst_rows(scored: Scored, count: int) -> list[Miss]:
    """The largest errors, as the mean over targets in units of each target's spread."""
    rows, truth, predictions, data = scored.rows, scored.truth, scored.predictions, scored.data
    errors = np.abs(predictions - truth) / scored.spreads
    known = (~np.isnan(errors)).sum(1)
    order = np.argsort(-np.nansum(errors, 1) / np.maximum(known, 1), kind="stable")
    main, misses = main_text(rows, data), []
    for row in order[known[order] > 0][:count]:
        record = rows.iloc[row]
        facts = [f"{name} {record[name]}" for name in dict.fromkeys(["fold", scored.group or "fold"]) if name in rows]
        lines = [
            [Cell(name), *(Cell(number(value, like=100 * spread), "number") for value in (label, guess))]
            for name, label, guess, spread in zip(
                scored.task.outputs, truth[row], predictions[row], scored.spreads, strict=True
            )
        ]
        if scored.task.gives_chances:  # Of many classes, the true one and the likeliest.
            lines = [lines[each] for each in dict.fromkeys([truth[row].argmax(), predictions[row].argmax()])]
        texts = [(name, *_split(record[name], OPENING if name == main else OPENING // 3)) for name in data.text_columns]
        misses.append(
            Miss(record[data.id_column], " · ".join(facts), Table(heading([""], ["true", "predicted"]), lines), texts)
        )
    return misses


def _split(text: str, opening: int) -> tuple[str, str, int]:
    space = text.rfind(" ", opening // 2, opening)
    cut = len(text) if len(text) <= 1.3 * opening else space if space > 0 else opening
    return text[:cut], text[cut:LONGEST_TEXT].lstrip(" "), max(0, len(text) - LONGEST_TEXT)
