import subprocess
import sys

import numpy as np
import pytest

import finetune
from finetune import api
from finetune.errors import UserError
from finetune.runs.identity import start_run
from finetune.runs.results import write_results
from finetune.tasks import Task
from tests import tiny
from tests.runs import made

ROWS = made.labelled()
TEST = made.labelled(30, seed=1).drop(columns="fold")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def members(rows=ROWS, sigmas=(0.5, 0.6, 1.0), folder="runs"):
    return [
        made.ours(f"{folder}/{seed}", rows, made.noisy(rows, sigma, seed), TEST, made.noisy(TEST, sigma, seed))
        for seed, sigma in enumerate(sigmas)
    ]


def test_a_blend_is_a_run_whose_submission_is_the_weighted_mean(capsys):
    runs = members()
    run = api.blend("runs/*", method="climb", out="blend")
    weights = np.array([list(run.metrics["weights"][str(each)].values()) for each in runs])
    expected = sum(weight * each.submission[["a", "b"]] for weight, each in zip(weights, runs, strict=True))
    np.testing.assert_allclose(run.submission[["a", "b"]], expected)
    assert run.metrics["in_sample"] < run.metrics["cv"] < 0.8 * min(each.metrics["cv"] for each in runs)
    assert run.metrics["test"] < 0.5 and run.complete
    assert run.rows["text"].equals(ROWS["text"]) and run.oof["id"].equals(ROWS["id"])
    printed = capsys.readouterr().out
    assert "Order of choice" in printed and f"In-sample: {run.metrics['in_sample']:.4f}" in printed


@pytest.mark.parametrize("command", [api.blend, api.stack])
@pytest.mark.parametrize("folds", [2, 5])
def test_a_folds_labels_play_no_part_in_its_predictions(command, folds):
    rows = made.labelled(folds=folds)
    predictions = [made.noisy(rows, 0.5 + 0.1 * seed, seed) for seed in range(3)]
    held, changed = rows["fold"] == 1, rows.copy()
    changed.loc[held, ["a", "b"]] = predictions[2][held] * 3
    results = []
    for name, table in (("first", rows), ("second", changed)):
        runs = [made.ours(f"{name}/{place}", table, each) for place, each in enumerate(predictions)]
        results.append(command(runs).oof[["pred_a", "pred_b"]].to_numpy())
    np.testing.assert_allclose(results[0][held], results[1][held], atol=1e-12)
    assert not np.allclose(results[0][~held], results[1][~held])


def test_a_hundred_noise_runs_show_no_skill():
    rows, random = made.labelled(200, targets=["a"]), np.random.default_rng(1)
    for index in range(100):
        made.foreign(f"runs/{index}", rows, random.normal(size=(200, 1)) * 0.5)
    for run in (api.blend("runs/*"), api.stack("runs/*")):
        assert run.metrics["cv"] > 0.99 * run.metrics["baseline"] and run.metrics["others"]["pearson"] < 0.15
    greedy = api.blend("runs/*", method="climb", negative=True).metrics
    assert greedy["in_sample"] < 0.8 * greedy["baseline"] and greedy["cv"] > greedy["baseline"]


def test_a_member_that_predicts_its_training_mean_gains_nothing():
    rows = made.labelled(1000, targets=["a"])
    rows["a"] += rows["fold"] - 2
    training_mean = np.array([[rows["a"][rows["fold"] != fold].mean()] for fold in rows["fold"]])
    runs = [made.ours("mean", rows, training_mean), made.ours("constant", rows, np.full((1000, 1), rows["a"].mean()))]
    limit = rows["a"].std(ddof=0)
    for run in (api.blend(runs), api.stack(runs), api.stack(runs, method="lightgbm")):
        assert run.metrics["cv"] >= 0.99 * limit
    # The leak is there to be found.
    assert api.blend(runs, method="climb", negative=True).metrics["cv"] < 0.7 * limit


@pytest.mark.parametrize("command", [api.blend, api.stack])
@pytest.mark.parametrize("metric", Task.metrics)
def test_every_metric_with_empty_labels_and_unscored_rows(command, metric):
    rows = made.labelled(600)
    rows[["a", "b"]] = rows[["a", "b"]].round()
    predictions = [made.noisy(rows, 0.8, seed) for seed in range(3)]
    if metric in ("log_loss", "accuracy"):
        rows[["a", "b"]] = 1.0 * (rows[["a", "b"]] > 0)
        predictions = [1 / (1 + np.exp(2 - 4 * made.noisy(rows, 0.6, seed))) for seed in range(3)]
    rows.loc[::9, "a"], rows.loc[::13, "fold"] = np.nan, -1
    runs = [made.ours(str(place), rows, each, metric=metric) for place, each in enumerate(predictions)]
    run = command(runs)
    sign = -1 if metric in ("pearson", "spearman", "qwk", "accuracy") else 1
    assert run.metric == metric
    assert sign * run.metrics["cv"] < min(sign * each.metrics["cv"] for each in runs)
    assert run.oof["pred_a"].isna().equals(rows["fold"] < 0)


def test_rows_are_matched_by_id_and_targets_by_name():
    first, second = members(sigmas=(0.5, 0.6))
    shuffled = second.oof.sample(frac=1, random_state=0)[["pred_b", "b", "a", "pred_a", "fold", "id"]]
    (first.path.parent / "other").mkdir()
    shuffled.assign(fold=shuffled["fold"] + 1).round({"a": 5, "b": 5}).to_csv("runs/other/oof.csv", index=False)
    second.submission[::-1].to_csv("runs/other/submission.csv", index=False)
    ours, mixed = api.blend([first, second], method="climb"), api.blend(["runs/other", first], method="climb")
    assert mixed.oof.equals(ours.oof) and mixed.submission.equals(ours.submission)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (ROWS[1:], r'bad has other ids than runs/0: it lacks 1, such as "0-00000"'),
        (made.labelled(401), r"bad has other ids than runs/0: it adds 1"),
        (ROWS.assign(id=["0-00001", *ROWS["id"][1:]]), 'bad has the id "0-00001" twice'),
        (ROWS.assign(b=ROWS["b"].mask(ROWS.index == 3, 9)), r'bad has other labels.*"b" of id "0-00003" is 9'),
        (ROWS.assign(fold=np.arange(400) // 80), r"bad has other folds.*cv\.from_run=runs/0"),
        (ROWS.drop(columns="b"), r"bad predicts a, but runs/0 predicts a, b"),
    ],
)
def test_runs_that_do_not_match_are_refused_by_name(rows, message, tmp_path):
    members(sigmas=[1])
    made.ours("bad", rows, made.noisy(rows, 1, 0))
    with pytest.raises(UserError, match=message):
        api.blend(["runs/0", "bad"], out="blend")
    assert not (tmp_path / "blend").exists()


def test_other_runs_that_cannot_be_blended():
    members(sigmas=[1])
    oof, partial = made.noisy(ROWS, 1, 1), np.where(ROWS[["fold"]] > 0, made.noisy(ROWS, 1, 1), np.nan)
    write_results(start_run("train", made.config_for("open", ROWS), ROWS, None, name=""), partial, None, complete=False)
    made.foreign("holes", ROWS, partial)
    made.ours("full", ROWS.assign(fold=-1), None)
    made.ours("mae", ROWS, oof, metric="mae")
    made.ours("test", ROWS, oof, TEST[1:], made.noisy(TEST[1:], 1, 0))
    refusals = {
        "open": r"open is incomplete.*again",
        "holes": "holes is incomplete",
        "full": "full has no folds",
        "mae": "metric=mcrmse",
        "test": r"submission\.csv of test has other ids",
    }
    for name, message in refusals.items():
        with pytest.raises(UserError, match=message):
            api.blend(["runs/0", name], method="mean")
    made.ours("single", ROWS.assign(fold=ROWS["fold"] % 2 - 1), oof)
    with pytest.raises(UserError, match="single validation fold"):
        api.blend("single")


def test_a_member_without_test_predictions_matters_only_if_it_has_weight(capsys):
    members(sigmas=[0.1])
    made.ours("runs/bare", ROWS, made.noisy(ROWS, 5, 1))
    assert api.blend("runs/*", method="best", out="best").submission is not None
    assert api.blend("runs/*", method="mean", out="mean").submission is None
    assert "because runs/bare has none" in capsys.readouterr().out


@pytest.mark.parametrize("out", [None, "runs/blend"])
def test_the_same_command_does_nothing_though_its_glob_now_matches_the_blend(out):
    members()
    first = api.blend("runs/*", out=out)
    before = made.contents("runs")
    assert api.blend("runs/*", out=out).path == first.path
    assert made.contents("runs") == before
    with pytest.raises(UserError, match='method: "auto" there, "mean" now'):
        api.blend("runs/*", method="mean", out=first.path)


def test_ensembles_and_runs_without_weights_are_members_too():
    runs = members()
    inner = [api.blend(runs[:2], out="blend"), api.stack(runs[1:], out="stack")]
    runs[0].drop_weights()
    outer = api.blend([*inner, runs[0]], method="climb", per_target=True)
    assert outer.metrics["cv"] < min(each.metrics["cv"] for each in inner)
    assert outer.submission["id"].equals(TEST["id"])
    with pytest.raises(UserError, match="runs/0 cannot predict: its weights were dropped"):
        inner[0].predict(["text"])


def test_a_choice_made_on_validation_rows_is_passed_on():
    run = start_run("train", made.config_for("picked", ROWS), ROWS, None, name="")
    write_results(run, made.noisy(ROWS, 1, 0), None, complete=True, selected_on_validation=True)
    assert api.blend("picked").selected_on_validation and not api.blend(members()).selected_on_validation


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runs": []}, "Name the runs"),
        ({"negative": True}, "Add method=climb"),
        ({"method": "mean", "per_target": True}, "does nothing"),
        ({"method": "climb", "per_target": True}, "single target"),
        ({"metric": "log_loss"}, "labels of 0 or 1"),
        ({"out": "a"}, "one of the runs"),
    ],
)
def test_settings_that_cannot_act_are_refused(settings, message):
    rows = made.labelled(20, targets=["a"])
    with pytest.raises(UserError, match=message):
        api.blend(**{"runs": made.foreign("a", rows, made.noisy(rows, 1, 0))} | settings)


def test_blending_imports_nothing_heavy(tmp_path, request):
    members()
    program = (
        f"import sys; from finetune.cli import main; assert not main(['blend', 'runs={tmp_path}/runs/*', "
        f"'out={tmp_path}/blend']); assert not {{'torch', 'scipy', 'sklearn', 'transformers'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=request.config.rootpath)


def test_members_that_joined_different_tables_make_predict_ask_for_one(trained, tmp_path):
    runs = []
    for word in ("clear", "vague"):
        table = tmp_path / f"{word}.csv"
        table.write_text("topic,question\n" + "".join(f"topic {index},{word}\n" for index in range(4)))
        runs.append(trained(text=["text", "question"], join=table, join_on="topic"))
    blended = finetune.blend(runs, method="mean", out=tmp_path / "blend")
    with pytest.raises(UserError, match="name that in join"):
        blended.predict(tiny.table(3))
    assert len(blended.predict(tiny.table(3), join=table)) == 3
