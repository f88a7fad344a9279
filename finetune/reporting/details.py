"""What the report shows beside scores: settings, curves, blend weights and the worst-predicted texts."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from finetune.errors import UserError
from finetune.reporting.charts import Chart, density_chart, line_chart
from finetune.reporting.comparison import Comparison, Entry
from finetune.reporting.scores import Cell, Table, main_text, number
from finetune.runs.files import read_json
from finetune.runs.identity import flatten
from finetune.runs.run import Run

MOST_CURVES = 12
MOST_CURVES_A_RUN = 10
OPENING, LONGEST_TEXT = 500, 6000


@dataclass(frozen=True)
class Miss:
    """A badly predicted row. Each text is its column, its opening, more of it, and the characters left out."""

    id: str
    facts: str
    scores: Table
    texts: list[tuple[str, str, str, int]]


def differing_settings(comparison: Comparison) -> dict[str, Table]:
    """For each kind of run that there are several of, the settings that are not the same in all."""
    kinds: dict[str, dict[str, dict[str, Any]]] = {}
    for entry in comparison.entries:
        kind, config = _settings(entry.run)
        kinds.setdefault(kind, {})[entry.name] = config
    tables = {}
    for kind, settings in kinds.items():
        keys = dict.fromkeys(key for each in settings.values() for key in each if key not in ("out", "run"))
        columns = {
            key: [_setting(key, each[key]) if key in each else "–" for each in settings.values()] for key in keys
        }
        differing = [
            [
                Cell(key.removesuffix("._target_")),
                *(Cell(cell, "code" + " changed" * (cell != cells[0])) for cell in cells),
            ]
            for key, cells in columns.items()
            if len(set(cells)) > 1
        ]
        if differing:
            table = Table([Cell(""), *map(Cell, settings)], differing)
            tables[kind] = table.turned() if len(differing) <= len(settings) else table
    return tables


def _settings(run: Run) -> tuple[str, dict[str, Any]]:
    """A run's kind and settings. A rescore counts as the run that it scores, at another length."""
    if run.traits.through == "source":
        with suppress(UserError):  # Its source may have been deleted.
            kind, settings = _settings(run.source("source"))
            return kind, settings | flatten(run.config)
    return run.kind, flatten(run.config)


def _setting(key: str, value: Any) -> str:
    if key.endswith("_target_"):
        return str(value).removeprefix("finetune.model.").removeprefix("pooling.").removeprefix("losses.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def training_curves(comparison: Comparison) -> dict[str, list[Chart]]:
    """The best runs' charts, by run, with a line for each model."""
    charts = {}
    for entry in comparison.entries:
        files = {model: entry.run.path / model / "curves.json" for model in entry.run.model_names[:MOST_CURVES_A_RUN]}
        curves = {model: read_json(file) for model, file in files.items() if file.exists()}
        pair = [
            line_chart("Training loss", "epoch", "loss", _lines(curves, "train", "loss")),
            line_chart("Validation score", "epoch", entry.run.metric, _lines(curves, "validation", "score")),
        ]
        if any(pair):
            charts[entry.name] = [chart for chart in pair if chart]
        if len(charts) == MOST_CURVES:
            break
    return charts


def _lines(curves: dict[str, Any], stage: str, value: str) -> dict[str, np.ndarray]:
    return {
        model: np.array([(point["epoch"], point[value]) for point in each.get(stage, [])], float).reshape(-1, 2)
        for model, each in curves.items()
    }


def predicted_against_true(comparison: Comparison) -> list[Chart]:
    if comparison.reference.task.gives_chances:  # Labels of 0 and 1 make no picture.
        return []
    columns = zip(comparison.targets, comparison.truth.T, comparison.entries[0].predictions.T, strict=True)
    return [chart for column in columns if (chart := density_chart(*column))]


def blend_weights(comparison: Comparison) -> dict[str, Table]:
    """What each blend or stack gives to each of its inputs."""
    return {entry.name: table for entry in comparison.entries if entry.run.combined and (table := _weights(entry))}


def _weights(entry: Entry) -> Table | None:
    record, targets = entry.run.metrics, entry.run.task.outputs
    if not (weights := record.get("weights") or record.get("importances")):
        return None
    used = {name: [each.get(target, 0.0) for target in targets] for name, each in weights.items() if any(each.values())}
    if all(len(set(values)) == 1 for values in used.values()):
        targets = ["weight" if "weights" in record else "importance"]
    rows = [
        [Cell(name), *(Cell(number(value), "number") for value in values[: len(targets)])]
        for name, values in sorted(used.items(), key=lambda pair: -np.abs(pair[1]).sum())
    ]
    notes = [f"Method: {record['method']}." if "method" in record else ""]
    notes += ["Each input's share of the trees' splits."] * ("weights" not in record)
    if record.get("in_sample") is not None:
        notes += [f"Nested score {number(record['cv'])}; in-sample {number(record['in_sample'])}."]
    notes += [f"Not used: {len(weights) - len(used)} of {len(weights)} inputs."] * (len(used) < len(weights))
    return Table([Cell(""), *(Cell(target, "number") for target in targets)], rows, " ".join(notes).strip())


def worst_rows(comparison: Comparison, count: int) -> list[Miss]:
    """The best run's largest errors, as the mean over targets in units of each target's spread."""
    rows, truth, predictions = comparison.rows, comparison.truth, comparison.entries[0].predictions
    spreads = pd.DataFrame(truth).std().to_numpy()
    errors = np.abs(predictions - truth) / np.where(spreads > 0, spreads, 1)
    known = (~np.isnan(errors)).sum(1)
    order = np.argsort(-np.nansum(errors, 1) / np.maximum(known, 1), kind="stable")
    data, main = comparison.reference.data, main_text(comparison)
    misses = []
    for row in order[known[order] > 0][:count]:
        record = rows.iloc[row]
        facts = [f"{name} {record[name]}" for name in dict.fromkeys(["fold", comparison.group or "fold"])]
        lines = [
            [Cell(name), *(Cell(number(value, like=100 * spread), "number") for value in (label, guess))]
            for name, label, guess, spread in zip(
                comparison.targets, truth[row], predictions[row], spreads, strict=True
            )
        ]
        if comparison.reference.task.gives_chances:  # Of many classes, the true one and the likeliest.
            lines = [lines[each] for each in dict.fromkeys([truth[row].argmax(), predictions[row].argmax()])]
        scores = Table([Cell(""), Cell("true", "number"), Cell("predicted", "number")], lines)
        texts = [(name, *_split(record[name], OPENING if name == main else OPENING // 3)) for name in data.text_columns]
        misses.append(Miss(record[data.id_column], " · ".join(facts), scores, texts))
    return misses


def _split(text: str, opening: int) -> tuple[str, str, int]:
    space = text.rfind(" ", opening // 2, opening)
    cut = len(text) if len(text) <= 1.3 * opening else space if space > 0 else opening
    return text[:cut], text[cut:LONGEST_TEXT].lstrip(" "), max(0, len(text) - LONGEST_TEXT)
