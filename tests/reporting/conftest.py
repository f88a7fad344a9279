import json

import numpy as np
import pytest

from finetune.api import compose
from finetune.runs.identity import start_run
from finetune.runs.results import write_results
from finetune.runs.splits import Tables


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    """`make_run(name, table, errors)` is a training run in runs/ whose predictions are the labels plus `errors`."""
    monkeypatch.chdir(tmp_path)

    def make(name, table, errors, *overrides, targets=("score",), text="text", done=None):
        settings = {"train": table, "id": "id", "text": text, "targets": list(targets), "out": f"runs/{name}"}
        config = compose("train", list(overrides), **settings)
        rows, test = Tables(config.data, config.cv, config.metric).rows, None
        run = start_run("train", config, rows, test, name=name)
        predictions = rows[list(targets)].to_numpy() + np.reshape(errors, (len(rows), -1))
        if done is not None:
            predictions[rows["fold"] >= done] = np.nan
        write_results(run, predictions, None, complete=done is None)
        for model in run.model_names[:done]:
            losses = [{"epoch": step / 100, "loss": 1 / step} for step in range(1, 301)]
            (run.path / model).mkdir()
            (run.path / model / "curves.json").write_text(json.dumps({"train": losses, "validation": []}))
        return run

    return make
