import gc
import shlex
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch
from filelock import FileLock

import finetune
from finetune import cli
from finetune.data.tokenizer import Reader
from finetune.launcher import later_trials
from finetune.sweep.trials import Sweep
from finetune.training.engine import Engine
from tests import tiny


def test_each_trial_is_a_run_and_the_best_command_remakes_the_best(sweep, capsys):
    out = "my sweep, ${1"
    table = sweep("pooling=mean,max", "train.lr=1e-5,1e-2", "metric=pearson", out=out)
    shown = capsys.readouterr().out
    runs = [finetune.load(Path(out, name)) for name in table["run"]]
    assert [run.metrics["cv"] for run in runs] == pytest.approx(sorted(table["cv"], reverse=True))
    assert [run.config["train"]["lr"] for run in runs] == list(table["train.lr"])
    assert list(table["rank"]) == [1, 2, 3, 4] and "Disk: up to" in shown
    assert {each.name for each in Path().iterdir()} == {out, "train.csv"}

    assert cli.main([*shlex.split(shown.splitlines()[-1])[1:], "out=again"]) == 0
    assert Path("again/oof.csv").read_bytes() == (runs[0].path / "oof.csv").read_bytes()


def test_failures_are_recorded_and_tried_again_next_time(sweep, folds_trained, capsys):
    folds_trained.faults[1] = torch.OutOfMemoryError("no room")
    grid = ["adapter=none,lora", "model.reinit_layers=0,1"]
    table = sweep(*grid)
    assert list(table["status"]) == ["done", "done", "failed", "failed"]
    assert table["error"][2] == "OutOfMemoryError: no room" and "cannot work" in table["error"][3]
    assert "Traceback" not in "".join(capsys.readouterr())

    folds_trained.clear()
    assert list(sweep(*grid)["status"]) == ["done", "done", "done", "failed"]
    assert folds_trained == [(table["run"][2], "fold-1"), (table["run"][2], "fold-2")]


def test_changed_data_fails_every_trial_and_changes_no_result(sweep, capsys):
    def results():
        return {path: path.read_bytes() for path in Path("out").rglob("*.csv")}

    sweep("seed=0,1", "cv.only=0")
    before = results()
    tiny.table(24, seed=1).to_csv("train.csv", index=False)
    sweep("seed=0,1", "cv.only=0", status=1)
    assert "Every trial failed" in capsys.readouterr().err and results() == before


def test_an_interrupted_or_widened_sweep_trains_only_what_is_missing(sweep, folds_trained):
    folds_trained.faults[4] = KeyboardInterrupt()
    sweep("seed=0,1", status=130)
    assert len(sweep("seed=2,0,1")) == 3
    assert len(folds_trained) == len(set(folds_trained)) == 9


def test_a_value_may_lie_idle_in_some_trials(sweep):
    table = sweep("adapter=none,lora", "adapter.rank=2,4", "adapter.alpha=8", "cv.only=0")
    assert sorted(table["adapter.rank"].fillna(0)) == [0, 2, 4]


def test_a_trial_that_another_process_holds_is_waited_for_and_ranked(sweep, folds_trained, monkeypatch):
    grid = ["seed=0,1", "cv.folds=2"]
    best, other = sweep(*grid, out="alone")["run"]
    Path("out", best, ".locks").mkdir(parents=True)
    held, close = FileLock(Path("out", best, ".locks/fold-1"), thread_local=False), Sweep._close
    # filelock refuses to wait for a lock that the same thread took.
    with ThreadPoolExecutor(1) as holder:
        holder.submit(held.acquire).result()
        release = threading.Timer(0.5, holder.submit, [held.release])
        monkeypatch.setattr(Sweep, "_close", lambda *given: (release.ident or release.start(), close(*given))[1])
        folds_trained.clear()
        table = sweep(*grid)
    assert list(table["run"]) == [best, other] and set(table["status"]) == {"done"}
    assert [name for name, _ in folds_trained] == [other, other, best, best]
    assert not list(Path("out").glob("*/ended-early.txt"))


def test_a_trial_knows_how_many_like_it_are_still_to_train(sweep, monkeypatch):
    counts, begin = [], Engine.begin
    monkeypatch.setattr(Engine, "begin", lambda *given: counts.append(later_trials.get()) or begin(*given))
    sweep("adapter=choice(none)", "seed=choice(1)", "cv.folds=0")
    sweep("adapter=none,lora", "seed=0,1", "cv.folds=0")
    assert counts == [0, 0, 1, 0] and later_trials.get() == 0
    counts.clear()
    sweep("hydra/sweeper=optuna", "train.lr=interval(1e-5,1e-4)", "hydra.sweeper.n_trials=2", "cv.only=0", out="search")
    assert counts == [1, 0]


def test_a_glob_leaves_out_a_failed_trial_and_its_name_is_refused(sweep, folds_trained):
    folds_trained.faults[1] = MemoryError
    done, failed = sweep("seed=1,2")["run"]
    assert list(finetune.blend("out/*", out="blend").metrics["weights"]) == [f"out/{done}"]
    with pytest.raises(finetune.UserError, match="is incomplete"):
        finetune.blend([f"out/{done}", f"out/{failed}"])


def test_trials_share_tokenisation(sweep, monkeypatch):
    run, read, texts, so_far = Sweep.run, Reader.read, [], []
    monkeypatch.setattr(Sweep, "run", lambda *given: (run(*given), so_far.append(len(texts)))[0])
    monkeypatch.setattr(Reader, "read", lambda self, batch, *a, **k: texts.extend(batch) or read(self, batch, *a, **k))
    tiny.table(24, seed=4321).to_csv("train.csv", index=False)  # Texts that no other test has tokenised.
    sweep("seed=0,1", "cv.only=0", "train.max_length=32")
    assert so_far[0] == so_far[1] >= 24


@pytest.mark.parametrize("command", ["train", "rescore", "probe"])
def test_no_model_or_tensor_outlives_its_trial(command, shared, folds_trained, monkeypatch):
    arguments = {
        "train": [*shared, "adapter=none,lora", "model.freeze_layers=0,1", "train.ema=0.9", "cv.only=0"],
        "rescore": ["run=base", "infer.max_length=8,16"],
        "probe": [*shared, "embed.max_length=8,16"],
    }[command]
    if command == "rescore":
        assert cli.main(["train", *shared, "train.epochs=1", "out=base"]) == 0
    folds_trained.faults[1] = MemoryError
    run, made, left = Sweep.run, weakref.WeakSet(), []

    def count(self, point):
        record = run(self, point)
        left.append((len(made), sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())))
        return record

    def watch(kind, method):
        real = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda self, *a, **k: made.add(self) or real(self, *a, **k))

    watch(torch.nn.Module, "__call__")
    watch(Engine, "__init__")
    monkeypatch.setattr(Sweep, "run", count)
    gc.disable()  # Python's own collections go by a count of objects, which says nothing of a card's memory.
    try:
        assert cli.main([command, "-m", *arguments, "out=out"]) == 0
    finally:
        gc.enable()
    assert len(left) >= 2 and set(left) == {(0, left[0][1])}


def test_rescore_and_probe_sweep_too(shared):
    assert cli.main(["train", *shared, "train.epochs=1", "out=base"]) == 0
    assert cli.main(["rescore", "-m", "run=base", "infer.max_length=8,64", "out=lengths"]) == 0
    assert cli.main(["probe", "-m", *shared, "head.kind=ridge,kernel", "head.gamma=1"]) == 0
    for path in ("lengths/sweep.csv", *Path("runs").glob("sweep-*/sweep.csv")):
        table = pd.read_csv(path)
        assert list(table["status"]) == ["done", "done"] and table["cv"][0] < table["cv"][1]
    assert list(table["head.kind"].sort_values()) == ["kernel", "ridge"]
    assert cli.main(["probe", "-m", *shared, "head.kind=ridge,kernel", "out=base"]) == 1
