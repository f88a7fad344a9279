"""Runs with made-up predictions and no models, ours and another program's."""

from pathlib import Path

import numpy as np
import pandas as pd

from finetune.config.data import CrossValidation, Data
from finetune.config.training import TrainConfig
from finetune.runs.files import atomic_folder
from finetune.runs.identity import start_run
from finetune.runs.results import write_results


def labelled(rows=400, targets=("a", "b"), folds=5, seed=0):
    random = np.random.default_rng(seed)
    columns = {name: random.normal(size=rows) for name in targets}
    texts = [f"text {seed} {index} " + "word " * random.integers(30) for index in range(rows)]
    ids = [f"{seed}-{index:05}" for index in range(rows)]
    return pd.DataFrame({"id": ids, "text": texts, **columns, "fold": np.arange(rows) % folds})


def targets_of(rows):
    return [name for name in rows if name in ("a", "b", "c")]


def noisy(rows, sigma, seed):
    """Predictions whose errors are independent of every other seed's."""
    truth = np.nan_to_num(rows[targets_of(rows)].to_numpy())
    return truth + np.random.default_rng([seed, 1]).normal(size=truth.shape) * sigma


def config_for(out, rows, group=None, id="id", **settings):
    data = Data(id=id, text=["text"], targets=targets_of(rows))
    return TrainConfig(data=data, cv=CrossValidation(group=group), out=out and str(out), **settings)


def ours(out, rows, oof, test=None, submission=None, **settings):
    run = start_run("train", config_for(out, rows, **settings), rows, test, name="made")
    for name in run.model_names:
        with atomic_folder(run.path / name) as folder:
            (folder / "backbone").mkdir()
            (folder / "backbone" / "model.safetensors").write_bytes(b"weights")
    write_results(run, oof, submission, complete=True)
    return run


def foreign(out, rows, oof):
    Path(out).mkdir(parents=True, exist_ok=True)
    predictions = {f"pred_{name}": oof[:, place] for place, name in enumerate(targets_of(rows))}
    rows.drop(columns="text").assign(**predictions).to_csv(Path(out, "oof.csv"), index=False)
    return str(out)


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
