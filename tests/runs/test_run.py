import json

import numpy as np
import pandas as pd
import pytest

from finetune.errors import UserError
from finetune.runs.formats import FORMAT
from finetune.runs.identity import start_run
from finetune.runs.results import write_results
from finetune.runs.run import Run, find_runs, read_fitted, write_fitted
from tests.runs import made

ROWS = made.labelled(20)
OOF = made.noisy(ROWS, 1, 0)


def test_results_read_back_exactly_with_ids_as_they_came(tmp_path):
    rows = ROWS.assign(id=["007", "1.99E+11", "NA", "=1+1", 'a,"b"', "é\nx", *ROWS["id"][6:]])
    rows.loc[0, "fold"], rows.loc[1, "a"] = -1, np.nan
    run = made.ours(tmp_path, rows, OOF, rows.drop(columns="fold"), OOF * 1e5)
    assert list(run.oof) == ["id", "fold", "a", "b", "pred_a", "pred_b"]
    assert run.oof["id"].tolist() == run.submission["id"].tolist() == rows["id"].tolist()
    np.testing.assert_array_equal(run.task.predictions(run.oof), np.vstack([[np.nan] * 2, OOF[1:]]))
    np.testing.assert_array_equal(run.submission[["a", "b"]], OOF * 1e5)
    truth = rows[["a", "b"]].to_numpy()
    assert run.metrics["cv"] == pytest.approx(np.sqrt(np.nanmean((truth - OOF)[1:] ** 2, 0)).mean())
    assert run.metrics["test"] == pytest.approx(np.sqrt(np.nanmean((truth - OOF * 1e5) ** 2, 0)).mean())
    assert run.metrics["format"] == FORMAT and run.metrics["peak_memory"] > 1e7 and "numpy" in run.metrics["versions"]


def test_a_run_is_incomplete_until_all_folds_are_in(tmp_path):
    run = start_run("train", made.config_for(tmp_path, ROWS), ROWS, None, name="a")
    write_results(run, np.where(ROWS[["fold"]] == 2, OOF, np.nan), None, complete=False)
    assert (run.complete, list(run.metrics["folds"])) == (False, ["2"])
    with pytest.raises(UserError, match=r"incomplete.*fold-0"):
        run.require_weights()
    write_results(run, OOF, None, complete=True)
    assert run.complete and not run.oof["pred_a"].isna().any()


def test_a_finished_run_never_changes_but_a_lost_file_comes_back(tmp_path):
    run = made.ours(tmp_path, ROWS, OOF)
    before, fingerprint = made.contents(tmp_path), run.fingerprint
    write_results(run, OOF.astype(np.float32), None, complete=True, seconds=5)
    write_results(run, OOF * np.nan, None, complete=False)
    assert made.contents(tmp_path) == before
    (tmp_path / "oof.csv").unlink()
    write_results(run, OOF, None, complete=True)
    assert (made.contents(tmp_path), run.fingerprint) == (before, fingerprint)


def test_dropped_weights_keep_the_fingerprint_and_are_explained(tmp_path):
    run = made.ours(tmp_path, ROWS, OOF)
    fingerprint = run.fingerprint
    run.drop_weights()
    assert not list(tmp_path.rglob("model.safetensors"))
    assert Run(tmp_path).fingerprint == fingerprint and run.complete
    with pytest.raises(UserError, match="weights were dropped"):
        run.require_weights()


def test_a_later_format_is_refused(tmp_path):
    made.ours(tmp_path, ROWS, OOF)
    (tmp_path / "run.json").write_text(json.dumps({"format": FORMAT + 1}))
    for attempt in (lambda: Run(tmp_path), lambda: made.ours(tmp_path, ROWS, OOF)):
        with pytest.raises(UserError, match=rf"format {FORMAT + 1}.*Upgrade"):
            attempt()


def test_opening_executes_nothing(tmp_path):
    made.ours(tmp_path / "run", ROWS, OOF)
    (tmp_path / "run/config.yaml").write_text(f"data: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    with pytest.raises(UserError, match=r"Cannot read .*config\.yaml"):
        _ = Run(tmp_path / "run").data
    assert not (tmp_path / "ran").exists()


def test_one_fold_has_one_writer(tmp_path):
    made.ours(tmp_path, ROWS, OOF)
    with Run(tmp_path).lock("fold-0"), Run(tmp_path).lock("fold-1"):  # noqa: SIM117
        with pytest.raises(UserError, match="Another process is working on fold-0"), Run(tmp_path).lock("fold-0"):
            pass
    with Run(tmp_path).lock("fold-0"):
        pass


@pytest.mark.parametrize(
    "saved", [{"index": False}, {"index": True}, {"index": False, "sep": ";", "decimal": ",", "encoding": "utf-8-sig"}]
)
def test_another_programs_predictions_open_as_a_run(tmp_path, saved):
    table = ROWS.rename(columns={"id": "essay_id"}).assign(pred_a=OOF[:, 0], pred_b=OOF[:, 1])
    table[["text", "essay_id", "a", "b", "pred_b", "pred_a", "fold"]].to_csv(tmp_path / "oof.csv", **saved)
    pd.DataFrame({"ID": ["x"], "b": [2.0], "a": [1.0]}).to_csv(tmp_path / "submission.csv", index=False)
    run = Run(tmp_path)
    assert (run.kind, run.complete, run.data.id, run.data.targets) == ("foreign", True, "essay_id", ["a", "b"])
    assert run.metrics["cv"] == pytest.approx(np.sqrt(((ROWS[["a", "b"]] - OOF) ** 2).mean()).mean())
    assert run.submission.to_dict("records") == [{"essay_id": "x", "a": 1.0, "b": 2.0}]
    with pytest.raises(UserError, match="no model"):
        run.require_weights()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,a,pred_a\nx,1,1\n", 'needs an id column, "fold"'),
        ("id,fold,a,prediction\nx,0,1,1\n", "pred_<target>"),
        ("id,fold,a,pred_a\nx,0.5,1,1\n", 'id "x": "fold" must be a whole number'),
        ("id,fold,a,pred_a\nx,0,1,inf\n", r"row 2.*pred_a"),
        ("", r"oof\.csv"),
    ],
)
def test_a_faulty_foreign_file_is_named(tmp_path, text, message):
    (tmp_path / "oof.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        _ = Run(tmp_path).metrics


def test_finding_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("runs/b", "runs/a", "runs/lr=[1]"):
        made.foreign(name, ROWS, OOF)
    (tmp_path / "runs/logs").mkdir()
    assert [str(run) for run in find_runs(["runs/lr=[1]", "runs/*", "./runs/a"])] == ["runs/lr=[1]", "runs/a", "runs/b"]
    mistakes = {"runs": r"runs/\*", "runs/aa": 'Did you mean "runs/a"', "x*": "No run matches", "runs/logs": "neither"}
    for pattern, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            find_runs([pattern])


def test_fitted_keys_keep_all_their_bits(tmp_path):
    write_fitted(tmp_path, np.array([2**64 - 1, 3, 3], np.uint64))
    assert read_fitted(tmp_path).tolist() == [3, 2**64 - 1]


@pytest.mark.parametrize(
    ("name", "content"), [("config.yaml", ""), ("metrics.json", "{}"), ("run.json", '{"format": 1}')]
)
def test_an_emptied_file_is_named(tmp_path, name, content):
    made.ours(tmp_path, ROWS, OOF)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"Cannot read .*{name}: it has no"):
        assert Run(tmp_path).complete and Run(tmp_path).oof is not None
