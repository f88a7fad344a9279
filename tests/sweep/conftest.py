import pandas as pd
import pytest

from finetune import cli
from tests import tiny


@pytest.fixture
def shared(backbone, tmp_path, monkeypatch):
    """The arguments of a small three-fold run, in a working folder that holds its table."""
    monkeypatch.chdir(tmp_path)
    tiny.table(24).to_csv("train.csv", index=False)
    return [
        "data.train=train.csv",
        "data.text=text",
        "data.targets=score",
        f"model.backbone={backbone()}",
        "cv.folds=3",
    ]


@pytest.fixture
def sweep(shared):
    """`sweep(*arguments)` runs `finetune train -m` into `out`, and gives its sweep.csv."""

    def run(*arguments, out="out", status=0):
        assert cli.main(["train", "-m", *shared, "train.epochs=1", f"out={out}", *arguments]) == status
        return pd.read_csv(f"{out}/sweep.csv") if status == 0 else None

    return run


@pytest.fixture
def folds_trained(monkeypatch):
    """The (run, fold) of each model that starts training. `.faults[n]` is raised in place of the n-th, from 0."""
    from finetune.training import loop as fold

    class Trained(list):
        def __init__(self):
            self.faults = {}

    real, trained = fold.train_model, Trained()

    def train_model(job, engine, run, split, *rest):
        if fault := trained.faults.pop(len(trained), None):
            raise fault
        trained.append((run.path.name, split.name))
        real(job, engine, run, split, *rest)

    monkeypatch.setattr(fold, "train_model", train_model)
    return trained
