"""What a finished model leaves beside its weights, and the run's results as the sum of those."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from finetune.runs.files import read_json, reading, write_json
from finetune.runs.places import fold_of
from finetune.runs.results import peak_memory, write_results
from finetune.runs.run import Run

PREDICTIONS, SUMMARY = "predictions.safetensors", "summary.json"
CHECKPOINTS = "checkpoints"


def checkpoint_path(run: Run, name: str) -> Path:
    return run.path / CHECKPOINTS / f"{name}.safetensors"


def write_outputs(folder: Path, predictions: dict[str, np.ndarray], summary: dict[str, Any]) -> None:
    """`predictions` may hold "validation", for the fold's rows in input order, and "test"."""
    save_file({name: np.ascontiguousarray(each) for name, each in predictions.items()}, folder / PREDICTIONS)
    write_json(folder / SUMMARY, {"peak_memory": peak_memory(), **summary})


def collect(run: Run, **extra: Any) -> None:
    """Write the run's results from the models that are in so far, whichever process trained them."""
    with run.lock("results", wait=True):
        names = [name for name in run.model_names if (run.path / name).exists()]
        folds = run.rows["fold"].to_numpy()
        oof, tests = np.full((len(folds), len(run.data.targets)), np.nan), []
        for name in names:
            with reading(run.path / name / PREDICTIONS):
                predictions = load_file(run.path / name / PREDICTIONS)
            if "validation" in predictions:
                oof[folds == fold_of(name)] = predictions["validation"]
            if "test" in predictions and name in run.predicting_models:
                tests.append(predictions["test"])
        models = {name: read_json(run.path / name / SUMMARY) for name in names}
        write_results(
            run,
            oof if any(name.startswith("fold-") for name in names) else None,
            np.mean(tests, axis=0) if tests else None,
            complete=names == run.model_names,
            seconds=sum(each["seconds"] for each in models.values()),
            peak_memory=max((each["peak_memory"] for each in models.values()), default=0),
            models=models,
            **extra,
        )
