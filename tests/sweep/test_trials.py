import gc
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import finetune
from finetune import cli
from finetune.data.tokenizer import Reader
from finetune.sweep.trials import Sweep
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


def test_only_the_best_keep_weights_and_the_rest_still_blend(sweep):
    other = sweep("seed=7,8", "train.lr=1e-6")["run"]
    table = sweep("train.lr=1e-5,1e-2,1e-3", "sweep.keep_best=1")
    assert {path.parts[1] for path in Path("out").glob("*/fold-0/backbone")} == {table["run"][0], *other}
    assert finetune.blend("out/*", out="blend").complete
    assert finetune.report("out/*", output="report.html").exists()


def test_weights_that_a_blend_needs_are_kept_for_as_long_as_it_is_there(sweep):
    def with_weights():
        return len(list(Path("out").glob("*/fold-0/backbone")))

    sweep("seed=1,2")
    blend = finetune.blend("out/*", method="mean", out="blend")
    sweep("seed=1,2", "sweep.keep_best=1")
    assert with_weights() == 2 and len(blend.predict(["clear"])) == 1
    shutil.rmtree("blend")
    sweep("seed=1,2", "sweep.keep_best=1")
    assert with_weights() == 1


def test_a_glob_leaves_out_a_failed_trial_and_its_name_is_refused(sweep, folds_trained):
    folds_trained.faults[1] = MemoryError
    done, failed = sweep("seed=1,2")["run"]
    assert list(finetune.blend("out/*", out="blend").metrics["weights"]) == [f"out/{done}"]
    with pytest.raises(finetune.UserError, match="is incomplete"):
        finetune.blend([f"out/{done}", f"out/{failed}"])


def test_trials_share_tokenisation_and_leave_no_tensors_behind(sweep, folds_trained, monkeypatch):
    run, read, tensors, texts, so_far = Sweep.run, Reader.read, [], [], []

    def counted(self, point):
        record = run(self, point)
        tensors.append(sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects()))
        so_far.append(len(texts))
        return record

    monkeypatch.setattr(Sweep, "run", counted)
    monkeypatch.setattr(Reader, "read", lambda self, batch, *a, **k: texts.extend(batch) or read(self, batch, *a, **k))
    tiny.table(24, seed=4321).to_csv("train.csv", index=False)  # Texts that no other test has tokenised.
    folds_trained.faults[1] = MemoryError
    sweep("seed=0,1,2", "cv.only=0", "train.max_length=32")
    assert len(tensors) == 3 and len(set(tensors)) == 1
    assert so_far[0] == so_far[2] >= 24


def test_rescore_and_probe_sweep_too(shared):
    assert cli.main(["train", *shared, "train.epochs=1", "out=base"]) == 0
    assert cli.main(["rescore", "-m", "run=base", "infer.max_length=8,64", "out=lengths"]) == 0
    assert cli.main(["probe", "-m", *shared, "head.kind=ridge,kernel", "head.gamma=1"]) == 0
    for path in ("lengths/sweep.csv", *Path("runs").glob("sweep-*/sweep.csv")):
        table = pd.read_csv(path)
        assert list(table["status"]) == ["done", "done"] and table["cv"][0] < table["cv"][1]
    assert list(table["head.kind"].sort_values()) == ["kernel", "ridge"]
    assert cli.main(["probe", "-m", *shared, "head.kind=ridge,kernel", "out=base"]) == 1
