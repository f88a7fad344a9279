"""What the report shows beside scores: the settings that differ, training curves and blend weights."""

import json
from contextlib import suppress
from typing import Any

import numpy as np

from finetune.errors import UserError
from finetune.reporting.charts import Chart, line_chart
from finetune.reporting.comparison import Comparison, Entry
from finetune.reporting.rendering import Cell, Table, number
from finetune.runs.files import read_json
from finetune.runs.identity import flatten
from finetune.runs.run import Run

MOST_CURVES = 12
MOST_CURVES_A_RUN = 10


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
            line_chart("Training loss", "epoch", "loss", _lines(curves, "train", "loss"), smooth=True),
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
