import json
import math
import signal
import statistics
from pathlib import Path

import optuna
import pytest

from finetune.errors import UserError
from finetune.runs.files import lock
from finetune.sweep.ledger import Record
from finetune.sweep.search import Sampler, Search, search
from finetune.sweep.space import Choices, Numbers
from finetune.sweep.trials import Sweep
from finetune.training.engine import Engine

SEARCH = ["hydra/sweeper=optuna", "train.lr=tag(log,interval(1e-5,1e-1))"]


def test_a_search_prunes_survives_a_failure_and_resumes(sweep, folds_trained):
    arguments = [*SEARCH, "adapter=lora", "adapter.rank=interval(1,8)", "hydra.sweeper.n_trials=8"]
    folds_trained.faults = {3: RuntimeError("made to fail"), 7: KeyboardInterrupt()}
    sweep(*arguments, out="s?%41", status=130)
    table = sweep(*arguments, out="s?%41")
    counts = table["status"].value_counts()
    assert len(table) == 8 and counts["failed"] == 1 and counts["pruned"] >= 1
    assert len(folds_trained) == len(set(folds_trained))
    for name, status in zip(table["run"], table["status"], strict=True):
        assert (sum(run == name for run, _ in folds_trained) == 3) == (status == "done")
    assert Path("s?%41/history.png").read_bytes().startswith(b"\x89PNG")
    importances = json.loads(Path("s?%41/importances.json").read_text())
    assert set(importances) == {"train.lr", "adapter.rank"} and sum(importances.values()) == pytest.approx(1)
    assert Path("s?%41/study.db").exists()


@pytest.mark.parametrize("moment", ["__init__", "step"])
def test_a_trial_whose_time_runs_out_carries_on(moment, sweep, monkeypatch, capsys):
    submitit = pytest.importorskip("submitit")
    arguments, real, saved = [*SEARCH, "hydra.sweeper.n_trials=1"], getattr(Engine, moment), []

    def as_submitit_does(number, frame):
        saved.append(any(Path("out").glob("*/checkpoints/fold-0.safetensors")))
        raise submitit.core.utils.UncompletedJobError("Job not requeued because: timed-out too many times.")

    previous = signal.signal(signal.SIGUSR2, as_submitit_does)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Engine, moment, lambda *a, **k: signal.raise_signal(signal.SIGUSR2) or real(*a, **k))
            sweep(*arguments, status=1)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert saved == [moment == "step"] and "The same command carries on" in capsys.readouterr().err
    assert list(sweep(*arguments)["status"]) == ["done"]
    assert ("resuming after step 1" in capsys.readouterr().out) == (moment == "step")


def test_a_study_refuses_other_data_other_settings_and_a_second_process(sweep, capsys):
    arguments = [*SEARCH, "hydra.sweeper.n_trials=1"]
    sweep(*arguments)
    with lock(Path("out"), "search", wait=False):
        sweep(*arguments, status=1)
    assert "Another search is running" in capsys.readouterr().err
    sweep(*arguments, "seed=1", status=1)
    assert "seed: 0 there, 1 now" in capsys.readouterr().err
    assert len(sweep(*SEARCH, "hydra.sweeper.n_trials=2", "hydra.sweeper.prune=false")) == 2
    Path("train.csv").write_text(Path("train.csv").read_text().replace("clear", "vague"))
    sweep(*arguments, status=1)
    assert "training rows" in capsys.readouterr().err
    assert len(optuna.load_study(study_name="finetune", storage="sqlite:///out/study.db").trials) == 2


def test_a_recipe_may_hold_the_search(sweep):
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/tune.yaml").write_text(
        "# @package _global_\ndefaults: [override /hydra/sweeper: optuna, override /hydra/sweeper/sampler: random]\n"
        "hydra: {sweeper: {n_trials: 2, params: {train.warmup: 'interval(0.2,0.4)'}}}"
    )
    table = sweep("--config-dir", "conf", "recipe=tune")
    assert len(table) == 2 and table["train.warmup"].between(0.2, 0.4).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hydra/sweeper=optuna"], "nothing to search"),
        ([*SEARCH, "metric=mae,rmse"], "one metric"),
        ([*SEARCH, "metric=choice(mae)"], "one metric"),
        ([*SEARCH, "cv.folds=0"], "gives none"),
        ([*SEARCH, "model.dropout=interval(0,2)"], "at most 0.99"),
        ([*SEARCH, "hydra.sweeper.n_trials=0"], "at least 1"),
        ([*SEARCH, "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.multivariate=true"], "no setting"),
        (["hydra/sweeper=optuna", "hydra/sweeper/sampler=cmaes", "pooling=mean,max"], "numbers only"),
    ],
)
def test_mistakes_stop_a_search_before_it_starts(arguments, message, sweep, capsys):
    sweep(*arguments, status=1)
    assert message in capsys.readouterr().err and not Path("out").exists()


def bowl(folder, settings, stop_at=None, fails=False):
    """Search a formula whose best is at x=0.01, y=7, and give the records."""
    space = {"x": Numbers(1e-5, 1.0, log=True), "y": Numbers(0, 10, 1, whole=True), "z": Choices(("a", "b"))}
    launched = []

    def launch(points):
        launched.append(points)
        if len(launched) == stop_at:
            raise KeyboardInterrupt
        scores = [-((math.log10(float(each["x"])) + 2) ** 2) - (int(each["y"]) - 7) ** 2 / 4 for each in points]
        status = "failed" if fails else "done"
        return [Record("", point, status, "pearson", score) for point, score in zip(points, scores, strict=True)]

    return search(settings, Sweep([], print, print, [], space, folder, "search", {"metric": "pearson"}), launch)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("finetune.sweep.search.report_study", lambda *arguments: None)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("sampler", [Sampler(), Sampler(multivariate=True), Sampler("cmaes", n_startup_trials=1)])
def test_a_sampler_closes_in_on_the_best(sampler, tmp_path):
    # A point that is drawn at random has a median score near -5.
    late = bowl(tmp_path, Search(sampler, n_trials=48, n_jobs=2))[-16:]
    assert statistics.median(record.score for record in late) > -2


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("kind", ["tpe", "cmaes", "random"])
def test_a_resumed_search_tries_the_same_points(kind, tmp_path):
    settings = Search(Sampler(kind, n_startup_trials=2), n_trials=5)
    with pytest.raises(KeyboardInterrupt):
        bowl(tmp_path / "stopped", settings, stop_at=3)
    whole = bowl(tmp_path / "whole", settings)
    assert bowl(tmp_path / "stopped", settings) == whole and len({record.point["x"] for record in whole}) == 5


def test_a_run_of_failures_does_not_use_up_the_search(tmp_path):
    with pytest.raises(UserError, match="5 trials in a row"):
        bowl(tmp_path, Search(n_trials=50), fails=True)
