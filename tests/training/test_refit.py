import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune import UserError, cli
from finetune.runs.inheritance import held_out_predictions
from finetune.training.engine import Engine
from tests import tiny
from tests.stored.make import STORED

ROWS, TEST, POOL = tiny.labelled(32), tiny.labelled(6, seed=1), tiny.labelled(12, seed=2)
QUICK = {"cv.folds": 2, "train.epochs": 1, "train.lr": 3e-3, "train.batch_size": 16}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def base(backbone, tmp_path_factory):
    """A run of grades whose files are gone. It predicts with its own full fit."""
    folder = tmp_path_factory.mktemp("refit")
    ROWS.to_csv(folder / "train.csv", index=False)
    settings = QUICK | {"model.backbone": backbone(), "cv.full_fits": 1, "cv.predict_with": "full", "task": "grades"}
    run = finetune.train(folder / "train.csv", "text", "grade", test=TEST, id="id", out=folder / "base", **settings)
    (folder / "train.csv").unlink()
    return run


def raw(run):
    return run.predict(TEST, raw=True)["grade"]


def test_a_refit_is_the_full_fit_with_the_runs_score_and_no_claim_to_its_predictions(base, capsys):
    final = finetune.refit(base, out="final")
    assert final.model_names == ["full-0"] and final.metrics["inherited"] is True
    np.testing.assert_allclose(raw(final), raw(base), atol=1e-5)
    assert all(final.metrics[key] == base.metrics[key] for key in ("cv", "folds", "thresholds", "test"))
    assert "CV (inherited)" in capsys.readouterr().out and "CV (inherited)" in final._repr_html_()
    pd.testing.assert_frame_equal(held_out_predictions(final), base.oof)
    with pytest.raises(UserError, match="out-of-fold"):
        finetune.blend([base, final])
    finetune.report([base, final])
    assert "out-of-fold" in Path("report.html").read_text()
    assert finetune.rescore(final, max_length=8).thresholds() == base.thresholds()

    bundle = finetune.export(final, out="bundle")
    assert not [file for file in bundle.rglob("*") if file.suffix in (".csv", ".parquet")]
    assert finetune.load(bundle).metrics["inherited"]
    pd.testing.assert_frame_equal(finetune.load(bundle).predict(TEST), final.submission, check_dtype=False)


def test_it_resumes_and_then_does_nothing(base, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        step = Engine.step
        patch.setattr(Engine, "step", lambda *given: signal.raise_signal(signal.SIGTERM) or step(*given))
        finetune.refit(base, out="final")
    np.testing.assert_allclose(raw(finetune.refit(base, out="final")), raw(base), atol=1e-5)
    before = Path("final/metrics.json").read_bytes()
    monkeypatch.setattr(Engine, "step", None)
    assert cli.main(["refit", f"run={base.path}", "out=final"]) == 0
    assert Path("final/metrics.json").read_bytes() == before
    with pytest.raises(UserError, match="training rows"):
        finetune.refit(base, ROWS[:1].assign(id="new"), out="final")


def test_added_rows_may_come_alone_or_with_the_old_ones(base, capsys):
    more = ROWS[:5].assign(id=list("abcde"), text=POOL["text"][:5])
    final = finetune.refit(base, more, out="final")
    assert list(final.rows["id"]) == [*ROWS["id"], *"abcde"] and "before 5 rows were added" in capsys.readouterr().out
    assert finetune.refit(base, pd.concat([ROWS[::-1], more]), out="final").identity == final.identity
    corrected = finetune.refit(final, ROWS[3:4].assign(grade=ROWS["grade"].max()))
    assert len(corrected.rows) == 37 and corrected.rows["grade"][3] == ROWS["grade"].max() != ROWS["grade"][3]
    assert corrected.metrics["inherited_from"] == "base" and len(held_out_predictions(corrected)) == 32


def test_without_ids_a_row_is_known_by_its_cells(backbone):
    rows = pd.concat([ROWS, ROWS[:1]])
    run = finetune.probe(rows, "text", "score", **{"model.backbone": backbone(), "cv.folds": 2})
    final = finetune.refit(run, pd.concat([POOL, rows, ROWS[:1]]))
    assert final.kind == "probe" and final.metrics["cv"] == run.metrics["cv"]
    assert list(final.rows["text"]) == [*rows["text"], *POOL["text"], ROWS["text"][0]]
    assert list(final.rows["id"]) == [str(each) for each in range(46)]


def test_it_trains_for_as_long_as_the_folds_did_and_keeps_a_rescored_length(backbone):
    stops = {"train.epochs": 6, "train.evals_per_epoch": 1, "train.keep": "best", "train.patience": 1, "train.lr": 0.3}
    run = finetune.train(ROWS, "text", "score", **QUICK | stops | {"model.backbone": backbone()})
    shorter = finetune.rescore(run, max_length=8)
    final = finetune.refit(shorter)
    kept = np.mean([each["kept_step"] for each in run.metrics["models"].values()])  # A fold's epoch is one step.
    assert final.config["train"]["epochs"] == int(kept + 0.5) < 6 and final.selected_on_validation
    assert final.config["infer"]["max_length"] == 8 and final.metrics["cv"] == shorter.metrics["cv"]


def test_a_student_has_no_cv_score_and_is_refitted_on_the_same_pool(base, backbone, capsys):
    POOL.to_csv("pool.csv", index=False)
    small = finetune.refit(base, out="small", **{"model.backbone": backbone("roberta"), "pseudo.pool": "pool.csv"})
    record = small.metrics
    assert record["cv"] is None and "inherited" not in record and record["teacher"]["cv"] == base.metrics["cv"]
    assert record["models"]["full-0"]["pool_rows"] == 12 and "has no CV score" in capsys.readouterr().out
    assert held_out_predictions(small) is None
    Path("pool.csv").rename("moved.csv")
    for pool in ({}, {"pseudo.pool": POOL[1:]}):
        with pytest.raises(UserError, match="needs the same one"):
            finetune.refit(small, **pool)
    np.testing.assert_allclose(raw(finetune.refit(small, **{"pseudo.pool": "moved.csv"})), raw(small), atol=1e-5)


@pytest.mark.parametrize("name", ["adapter", "rescore", "probe"])
def test_a_run_of_the_first_format_is_refitted(name, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format-1", "old"))
    Path("backbone").rename("moved")
    with pytest.raises(UserError, match="no longer there"):
        finetune.refit(name)
    final = finetune.refit(name, **{"model.backbone": "moved"})
    assert final.metrics["cv"] == json.loads(Path(name, "metrics.json").read_text())["cv"]
    assert final.data.rules == 1 and final.complete


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epochs": 3}, "train.epochs does nothing"),
        ({"pooling": "max"}, "pooling does nothing"),
        ({"model": "minilm"}, "pseudo.pool"),
        ({"pseudo.pool": POOL}, "needs model="),
        ({"train": POOL[:1].assign(id=ROWS["id"][0], grade=3)}, "another text"),
        ({"train": POOL.assign(grade=9)}, "no threshold"),
        ({"join": "a.csv"}, "without a second table"),
        ({"model": "minilm", "pseudo.pool": POOL, "adapter.rank": 2}, "adapter.rank does nothing"),
        ({"model": "minilm", "pseudo.pool": POOL, "train.keep": "best"}, "needs validation rows"),
    ],
)
def test_what_cannot_act_is_refused(base, changes, message):
    with pytest.raises(UserError, match=message):
        finetune.refit(base, **changes)
    assert not Path("runs").exists()


def test_a_runs_own_code_needs_trust(base):
    config = Path(shutil.copytree(base.path, "copy"), "config.yaml")
    Path("own.py").write_text("raise SystemExit")
    config.write_text(config.read_text().replace("finetune.model.losses.MSE", "own.py:Loss"))
    with pytest.raises(UserError, match="trust_code=true"):
        finetune.refit("copy")
