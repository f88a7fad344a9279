"""Whose weights a sweep keeps, and which trials it prunes."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune import cli
from finetune.sweep.ledger import Ledger, Record, pruning_bar
from finetune.training.engine import Engine
from tests import tiny

GRID = ["seed=1,2", "cv.folds=2"]


def with_weights():
    return {path.parts[1] for path in Path("out").glob("*/fold-0/backbone")}


def test_only_the_best_keep_weights_and_the_rest_still_blend(sweep):
    other = sweep("seed=7,8", "train.lr=1e-6")["run"]
    table = sweep("train.lr=1e-5,1e-2,1e-3", "sweep.keep_best=1")
    assert with_weights() == {table["run"][0], *other}
    assert finetune.blend("out/*", out="blend").complete
    assert finetune.report("out/*", output="report.html").exists()


def test_a_blend_keeps_its_weights_wherever_it_goes_until_the_user_lets_go(sweep, capsys):
    best, weak = sweep(*GRID)["run"]
    finetune.blend("out/*", method="mean", out="blend")
    Path("blend").rename("renamed")
    sweep(*GRID, "sweep.keep_best=1")
    assert len(finetune.load("renamed").predict(["clear"])) == 1
    shutil.rmtree("renamed")
    assert f"delete out/{weak}/.needed-by." in capsys.readouterr().out
    shutil.rmtree(f"out/{weak}/.needed-by")
    sweep(*GRID, "sweep.keep_best=1")
    assert with_weights() == {best}


@pytest.mark.parametrize(
    "built",
    [
        "probe model.backbone={}/fold-0/backbone data.train=other.csv",
        "train model.backbone={}/fold-0/backbone data.train=other.csv adapter=lora",
        "train model.init_from={} cv.only=0",
        "train pseudo.teachers={} pseudo.pool=other.csv cv.only=0",
    ],
)
def test_a_run_that_is_built_on_a_trial_keeps_its_weights(built, sweep, shared):
    tiny.table(12, seed=5).to_csv("other.csv", index=False)
    weak = sweep(*GRID)["run"][1]
    name, *more = built.format(f"out/{weak}").split()
    command = [name, *shared, "cv.folds=2", *more, "out=built"]
    assert cli.main(command) == 0
    sweep(*GRID, "sweep.keep_best=1")
    assert weak in with_weights() and cli.main([each for each in command if each != "cv.only=0"]) == 0
    assert len(finetune.load("built").predict(["clear"])) == 1


def test_a_probe_of_format_1_is_found_though_it_left_no_note(tmp_path):
    stored = Path(__file__).parents[1] / "stored/format-1"
    ledger = Ledger(tmp_path / "out", "key")
    for score, name in enumerate(["best", "probed", "unused"]):
        shutil.copytree(stored / "train", tmp_path / "out" / name, ignore=shutil.ignore_patterns(".needed-by"))
        ledger.write(Record(name, {}, "done", "rmse", score))
    settings = shutil.copytree(stored / "probe", tmp_path / "probe") / "config.yaml"
    (base,) = finetune.load(settings.parent).config["model"]["backbone"]
    settings.write_text(settings.read_text().replace(f"- {base}\n", f"- {tmp_path}/out/probed/fold-0/backbone\n"))
    ledger.keep_best(1)
    assert {path.parts[-3] for path in tmp_path.glob("out/*/fold-0/backbone")} == {"best", "probed"}


def test_the_bar_compares_the_same_folds_of_finished_trials():
    folds = [[1.0, 5.0, 9.0], [2.0, 8.0, 9.0], [6.0, 2.0, 9.0]]
    records = [Record("a", {}, "done", "mae", 1.0, each) for each in folds] + [Record("b", {}, "pruned", "mae", 9, [9])]
    assert pruning_bar(records) == [2.0, 4.0]
    assert pruning_bar(records[2:]) == []
    # A fold that has no score, such as one whose labels are all equal, must not shift the others or prune everything.
    bar = pruning_bar([Record("a", {}, "done", "pearson", 0.5, [0.4, None, 0.6, 0.5])] * 2)
    assert bar[0] == 0.4 and len(bar) == 3 and all(map(math.isnan, bar[1:]))


@pytest.fixture
def graded(shared, monkeypatch):
    """Makes each evaluation predict the true grades plus `noise(engine)`, all shrunk so far that they round to one."""
    table = tiny.table(90, longest=8)
    table = table.assign(text=table["text"] + table["id"], score=np.arange(90) % 5)
    table.to_csv("train.csv", index=False)
    errors = np.random.default_rng(0).normal(size=90)

    def predicting(noise):
        def predict(engine, batcher, rows):
            return 2 + 0.02 * (table["score"].to_numpy() + noise(engine) * errors)[rows, None]

        monkeypatch.setattr(Engine, "predict", predict)

    return predicting


def test_under_qwk_only_a_worse_trial_is_pruned(graded, sweep):
    noises, seen = [1.0, 0.9, 0.1, 20.0], {}
    graded(lambda engine: noises[seen.setdefault(engine.config.out, len(seen))])
    search = ["hydra/sweeper=optuna", "train.lr=interval(1e-5,1e-4)", "hydra.sweeper.n_trials=4"]
    table = sweep(*search, "metric=qwk", "train.batch_size=64").set_index("run").loc[[Path(each).name for each in seen]]
    assert list(table["status"]) == ["done", "done", "done", "pruned"] and table["rank"].iloc[2] == 1


def test_under_qwk_the_best_checkpoint_is_kept(graded, shared):
    noises = iter([3.0, 0.1, 1.0])
    graded(lambda engine: next(noises, 0.1))
    settings = [
        "metric=qwk",
        "train.keep=best",
        "train.epochs=3",
        "train.evals_per_epoch=1",
        "train.batch_size=64",
        "cv.only=0",
        "out=run",
    ]
    assert cli.main(["train", *shared, *settings]) == 0
    metrics, curve = finetune.load("run").metrics, json.loads(Path("run/fold-0/curves.json").read_text())["validation"]
    assert metrics["models"]["fold-0"]["kept_step"] == 2
    assert pd.DataFrame(curve)["score"].max() == metrics["models"]["fold-0"]["score"] == metrics["folds"]["0"] > 0.9
