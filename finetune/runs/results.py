"""The one writer of oof.csv, submission.csv and metrics.json, for every kind of run."""

import platform
import resource
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from finetune.console import say, show_table
from finetune.metrics import Thresholds
from finetune.runs.files import atomic_file, fold_of, write_json
from finetune.runs.inheritance import whose_scores
from finetune.runs.run import UNROUNDED, Run
from finetune.tables.writers import write_csv
from finetune.tasks import Task

_LIBRARIES = ("finetune", "numpy", "pandas", "torch", "transformers", "peft", "bitsandbytes", "lightgbm")


def collect(run: Run, models: Mapping[str, Mapping[str, np.ndarray]], /, **extra: Any) -> None:
    """Write the run's results from the models that are in so far.

    Each has "validation", for its fold's rows in input order, and "test", where it predicts those.
    """
    folds = run.rows["fold"].to_numpy()
    oof = np.full((len(folds), len(run.task.outputs)), np.nan)
    scored = [name for name, found in models.items() if "validation" in found]
    for name in scored:
        oof[folds == fold_of(name)] = models[name]["validation"]
    tests = [models[name]["test"] for name in run.predicting_models if "test" in models.get(name, ())]
    test = np.mean(tests, axis=0) if tests else None
    write_results(run, oof if scored else None, test, complete=models.keys() == set(run.model_names), **extra)


def write_results(run: Run, oof: np.ndarray | None, test: np.ndarray | None, *, complete: bool, **extra: Any) -> None:
    """Write oof.csv, submission.csv and, last, metrics.json with `extra` in it. A finished run's files are kept.

    oof: [rows, targets], NaN where not predicted. test: [test rows, targets].
    """
    data, task = run.data, run.task
    with run.lock("write-results", wait=True):
        record = run.metrics
        finished = record["complete"]
        if finished and not complete:
            return
        if oof is not None and (run.rows["fold"] >= 0).any():
            frame = run.rows[[data.id_column, "fold", *task.targets]]
            predictions = np.where(frame[["fold"]].to_numpy() >= 0, np.asarray(oof, float), np.nan)
            frame = frame.assign(**{f"pred_{name}": values for name, values in task.columns(predictions).items()})
            _write_table(frame, run.path / "oof.csv", keep=finished)
            record |= run.score_oof(frame)
        if test is not None and (rows := run.test_rows) is not None:
            ids = rows[data.id_column]
            cuts = (record | extra).get("thresholds") or task.plain_thresholds
            if task.gives_grades:
                _write_table(prediction_frame(ids, test, task), run.path / UNROUNDED, keep=finished)
            submission = prediction_frame(ids, test, task, cuts if task.gives_grades else None)
            _write_table(submission, run.path / "submission.csv", keep=finished)
            if (labels := task.test_labels(rows, run.rows)) is not None:
                record["test"] = task.metric(run.metric).score(labels, test, cuts)
        if not finished:
            selected = bool(record["selected_on_validation"] or extra.get("selected_on_validation"))
            usage = {"versions": _versions(), "seconds": None, "peak_memory": peak_memory()}
            state = {"complete": complete, "selected_on_validation": selected}
            write_json(run.path / "metrics.json", record | usage | extra | state)


def prediction_frame(
    ids: "pd.Series[str]", predictions: np.ndarray, task: Task, thresholds: list[Thresholds] | None = None
) -> pd.DataFrame:
    """The layout of submission.csv and of `predict`."""
    return pd.DataFrame({str(ids.name): ids.array, **task.columns(predictions, thresholds)}, copy=False)


def peak_memory() -> int:
    """The most bytes of host memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def score_lines(run: Run) -> list[tuple[str, float | None]]:
    record = run.metrics
    scores = [(f"fold {fold}", score) for fold, score in record["folds"].items()]
    if len(record["targets"]) > 1:
        scores += record["targets"].items()
    if record["cv"] is not None:
        scores += [("CV" if record["complete"] or record.get("inherited") else "CV so far", record["cv"])]
        if record.get("inherited"):
            scores = [(f"{name} (inherited)", score) for name, score in scores]
        scores += [(run.task.baseline_name, record.get("baseline"))]
    if record["test"] is not None:
        scores += [("test", record["test"])]
    return scores


def other_scores(record: Mapping[str, Any]) -> str:
    """The related metrics of a metrics.json, as a phrase."""
    return ", ".join(f"{name} {score:,.4f}" for name, score in record.get("others", {}).items() if score is not None)


def show_results(run: Run) -> None:
    record = run.metrics
    if scores := score_lines(run):
        show_table(["", record["metric"]], [(name, "undefined" if score is None else score) for name, score in scores])
    if others := other_scores(record):
        also = "Also inherited" if record.get("inherited") else "Also"
        say(f"{also}: {others}.")
    if remark := whose_scores(record):
        say(remark)
    if record["selected_on_validation"]:
        say("Checkpoints were chosen on the validation rows, so the CV score is somewhat optimistic.")
    if not record["complete"]:
        missing = [name for name in run.model_names if not (run.path / name).exists()]
        say(f"The run is incomplete. Still to train: {', '.join(missing)}.")
    files = [name for name in ("oof.csv", "submission.csv", "metrics.json") if (run.path / name).exists()]
    say(f"In {run}: {', '.join(files)}")


def _write_table(frame: pd.DataFrame, path: Path, *, keep: bool) -> None:
    if not (keep and path.exists()):
        with atomic_file(path) as temporary:
            write_csv(frame, temporary)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        if name in sys.modules:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
    return versions
