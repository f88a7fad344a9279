"""Every task through every command, and the design's promises for each."""

import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as reference

import finetune
from finetune import cli
from finetune.config.data import CrossValidation, Data
from finetune.metrics import apply_thresholds, fit_thresholds
from finetune.runs.splits import Tables
from finetune.training.engine import Engine
from tests import tiny

TASKS = tiny.TASKS
WINNERS = ["winner_model_a", "winner_model_b", "winner_tie"]
LEARNS = {"train.epochs": 4, "train.lr": 3e-3, "train.head_lr": 1e-2}


@pytest.fixture
def shared(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"id": "id", "model.backbone": backbone(), "cv.folds": 2}


def outside_score(name, oof):
    """The run's own metric, from scikit-learn."""
    if name == "grades":
        grades = pd.Series(0.0, oof.index)
        for held in (oof["fold"] == fold for fold in set(oof["fold"])):
            cuts = fit_thresholds(*(oof.loc[~held, each].to_numpy(float) for each in ("grade", "pred_grade")))
            grades[held] = apply_thresholds(cuts, oof.loc[held, "pred_grade"].to_numpy())
        return reference.cohen_kappa_score(oof["grade"], grades, weights="quadratic", labels=range(1, 6))
    if name == "classes":
        return reference.log_loss(oof["level"], oof[[f"pred_level_{each}" for each in ("high", "low", "mid")]])
    if name == "preference":
        return reference.log_loss(oof[["wins", "loses", "ties"]], oof[["pred_wins", "pred_loses", "pred_ties"]])
    return reference.accuracy_score(oof["wins"], oof["pred_wins"] > 0.5)


@pytest.mark.parametrize("name", TASKS)
def test_a_task_goes_through_every_command(shared, name):
    rows, test = tiny.labelled(96), tiny.labelled(12, seed=1)
    shared |= TASKS[name] | {"test": test}
    trained, probed = finetune.train(rows, out="a", **shared, **LEARNS), finetune.probe(rows, out="b", **shared)
    taught = {"pseudo.teachers": ["b"], "pseudo.pool": tiny.labelled(8, seed=2), "model.init_from": "a"}
    runs = [trained, probed, finetune.train(rows, out="c", **shared, **taught, **{"train.epochs": 1})]
    runs += [finetune.rescore("a", max_length=12, out="d")]
    runs += [finetune.blend(runs, out="e"), finetune.stack(["a", "b"], out="f")]
    metric = trained.task.metric(trained.metric)
    for run in runs:
        record, found = run.metrics, run.predict(test)
        assert metric.as_loss(record["cv"]) < metric.as_loss(record["baseline"]), run
        assert record["test"] is not None
        assert outside_score(name, run.oof[run.oof["fold"] >= 0]) == pytest.approx(record["cv"])
        pd.testing.assert_frame_equal(found, run.submission, atol=1e-4, check_dtype=False)
        if len(outputs := run.task.outputs) > 1:
            assert found[outputs].min().min() >= 0 and np.allclose(found[outputs].sum(axis=1), 1)

    small = {"model.backbone": shared["model.backbone"], "pseudo.pool": taught["pseudo.pool"], "train.epochs": 1}
    for source, changes in ((runs[2], {"pseudo.pool": taught["pseudo.pool"]}), (probed, {}), (runs[4], small)):
        final = finetune.refit(source, tiny.labelled(8, seed=3), **changes)
        assert final.task == source.task and final.metrics.get("thresholds") == source.metrics.get("thresholds")
        assert final.metrics["cv"] == (None if source.combined else source.metrics["cv"])
        pd.testing.assert_frame_equal(final.predict(test), final.submission, atol=1e-4, check_dtype=False)

    finetune.predict(finetune.export("e", out="bundle"), test, output="scores.csv")
    pd.testing.assert_frame_equal(pd.read_csv("scores.csv"), pd.read_csv("e/submission.csv"), atol=1e-4)
    assert trained.task.baseline_name in finetune.report(runs).read_text()

    rows.to_csv("train.csv", index=False)
    words = [f"{'data.' * (key != 'task')}{key}={value}".replace("'", "") for key, value in TASKS[name].items()]
    fixed = ["data.train=train.csv", "cv.folds=2", f"model.backbone={shared['model.backbone']}", "out=sweep"]
    assert cli.main(["probe", "-m", *words, *fixed, "embed.pooling=mean,max"]) == 0
    assert list(pd.read_csv("sweep/sweep.csv")["metric"]) == [metric.name] * 2


@pytest.mark.parametrize("name", TASKS)
def test_the_budget_and_a_stop_change_nothing(shared, monkeypatch, name):
    rows, shared = tiny.labelled(32), shared | TASKS[name] | LEARNS | {"train.epochs": 2}
    calm = finetune.train(rows, out="calm", **shared)
    split = finetune.train(rows, out="split", **shared, **{"train.token_budget": 1})
    np.testing.assert_allclose(*(run.task.predictions(run.oof) for run in (calm, split)), atol=1e-4)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        step = Engine.step
        patch.setattr(Engine, "step", lambda *given: signal.raise_signal(signal.SIGTERM) or step(*given))
        finetune.train(rows, out="stopped", **shared)
    finetune.train(rows, out="stopped", **shared)
    assert Path("stopped/oof.csv").read_bytes() == Path("calm/oof.csv").read_bytes()


@pytest.mark.parametrize(
    ("recipe", "outputs"),
    [("essay_grades", ["score"]), ("answer_preference", WINNERS), ("toxicity_pairs", None)],
)
def test_a_recipe_of_another_task_trains_and_reloads(shared, recipe, outputs):
    made = tiny.labelled(24)
    names = {"id": "id", "essay_id": "id", "full_text": "text", "score": "grade", "prompt": "topic"}
    names |= {"response_a": "text", "response_b": "other", "more_toxic": "text", "less_toxic": "other"}
    names |= dict(zip(WINNERS, ["wins", "loses", "ties"], strict=True))
    rows = pd.DataFrame({name: made[column] for name, column in names.items()})
    run = finetune.train(rows, test=rows[:4], overrides=[f"recipe={recipe}"], **shared)
    assert run.task.name != "regression" and np.isfinite(run.metrics["cv"])
    assert list(run.submission)[1:] == (outputs or run.task.outputs)
    again = finetune.load(run.path).predict(rows[:4])
    pd.testing.assert_frame_equal(again, run.submission, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", TASKS)
def test_shuffled_labels_show_no_skill(shared, name):
    rows, shared = tiny.labelled(300, longest=10), shared | TASKS[name]
    labels = list(np.atleast_1d(shared["targets"]))
    rows[labels] = rows[labels].sample(frac=1, random_state=0).reset_index(drop=True)
    quick = LEARNS | {"train.epochs": 2, "train.batch_size": 32}
    runs = [finetune.train(rows, **shared, **quick), finetune.probe(rows, **shared)]
    for run in [*runs, finetune.blend(runs), finetune.stack(runs)]:
        metric, record = run.task.metric(run.metric), run.metrics
        assert metric.as_loss(record["cv"]) > metric.as_loss(record["baseline"]) - (
            0.02 if metric.name == "log_loss" else 0.15
        )


@pytest.mark.parametrize(("labels", "written"), [("grade", r"[1-5]"), ("half", r"\d\.[05]")])
def test_grades_are_written_as_the_labels_were(shared, labels, written):
    rows, test = (tiny.labelled(count, seed).eval("half = grade / 2") for count, seed in ((60, 0), (20, 1)))
    run = finetune.probe(rows, "text", labels, test=test, task="grades", out="a", **shared)
    assert pd.read_csv("a/submission.csv", dtype=str)[labels].str.fullmatch(written).all()
    assert run.oof[f"pred_{labels}"].nunique() == 60
    raw, grades = (run.predict(test, raw=each)[labels] for each in (True, False))
    (cuts,) = run.metrics["thresholds"]
    np.testing.assert_array_equal(grades, np.array(cuts["grades"])[np.searchsorted(cuts["cuts"], raw)])
    kappa = reference.cohen_kappa_score(
        *((2 * each).astype(int) for each in (test[labels], grades)), weights="quadratic", labels=range(11)
    )
    assert run.metrics["test"] == pytest.approx(kappa)

    plain = finetune.probe(rows, "text", labels, metric="qwk", **shared)
    assert plain.predict(test)[labels].nunique() == 20
    np.testing.assert_array_equal(plain.predict(test, grades=True)[labels], grades)
    with pytest.raises(finetune.UserError, match="raw=true does nothing"):
        plain.predict(test, raw=True)


def test_a_class_that_a_fold_or_all_training_lacks_is_named(shared, capsys):
    rows, test = tiny.labelled(30), tiny.labelled(6, seed=1)
    rows.loc[0, "level"], test.loc[0, "level"] = "rare", "new"
    run = finetune.train(rows, test=test, metric="accuracy", **shared, **TASKS["classes"], **{"train.epochs": 1})
    shown = capsys.readouterr().out
    assert f"fold-{run.oof['fold'][0]} has no row of rare" in shown and "Only the test rows have new" in shown
    assert run.metrics["test"] == pytest.approx((run.submission["level"] == test["level"]).mean())
    assert np.isfinite(run.metrics["others"]["log_loss"])


@pytest.mark.parametrize(
    ("changes", "labels", "message"),
    [
        ({"targets": "level"}, {"level": ["Good", "good", "bad"] * 4}, "both"),
        ({"targets": "level"}, {"level": "one"}, "2 to 1,000 different classes"),
        ({"targets": ["wins", "loses"]}, {"wins": 1, "loses": 1}, "add up to 1"),
        ({"targets": "level", "metric": "qwk"}, {}, "cannot score task=classes"),
        ({"targets": "level", "loss": "l1"}, {}, "for numbers and grades"),
        ({"task": "regression", "targets": "level"}, {}, "task=classes"),
        ({"task": "regression", "targets": "score", "loss": "margin"}, {}, "for task=comparisons"),
        ({"task": "comparisons", "text": ["text", "other"], "targets": "grade"}, {}, "from 0 to 1"),
        ({"task": "comparisons", "targets": "wins"}, {}, "two text columns"),
        ({"targets": "level", "context": "topic"}, {}, "data.context does nothing"),
    ],
)
def test_what_a_task_cannot_take_is_refused(shared, changes, labels, message):
    with pytest.raises(finetune.UserError, match=message):
        finetune.train(tiny.labelled(12).assign(**labels), **shared | {"task": "classes", "text": "text"} | changes)
    assert not Path("runs").exists()


def test_folds_are_balanced_by_class_and_by_a_column():
    rows = tiny.labelled(200).assign(
        source=np.random.default_rng(0).choice(list("abcd"), 200, p=[0.8, 0.1, 0.05, 0.05])
    )
    data = Data(train=rows, id="id", text=["text"], targets=["level"])
    folds = Tables(data, CrossValidation(stratify="source"), "log_loss", "classes").folds
    for column in ("level", "source"):
        assert np.ptp(pd.crosstab(rows[column], folds).to_numpy(), axis=1).max() <= 2


@pytest.mark.parametrize("texts", [60, 3000], ids=["one connected graph", "short chains"])
def test_no_text_is_on_both_sides_of_a_fold(texts):
    ends = np.random.default_rng(0).integers(texts, size=(400, 2))
    rows = pd.DataFrame(
        {"id": range(400), "a": [f"Text {each}" for each in ends[:, 0]], "b": [f"text {each}!" for each in ends[:, 1]]}
    )
    tables, turned = (
        Tables(Data(train=each, id="id", text=["a", "b"]), CrossValidation(), "accuracy", "comparisons")
        for each in (rows, rows[::-1])
    )
    np.testing.assert_array_equal(tables.folds, turned.folds[::-1])
    for split in tables.split(0, []):
        assert len(split.validation) > 15 and len(split.train) > 200
        assert not set(ends[split.train].flat) & set(ends[split.validation].flat)
    assert (tables.folds >= 0).all() == (texts == 3000)


def test_pairs_that_the_first_always_wins_teach_a_score_for_single_texts(shared):
    rows, new = tiny.labelled(120), tiny.labelled(30, seed=1)
    wins = rows["wins"] == 1
    pairs = rows.assign(a=rows["text"].where(wins, rows["other"]), b=rows["other"].where(wins, rows["text"]))
    shared |= {"task": "comparisons", "text": ["a", "b"], "context": "topic"}
    runs = [finetune.train(pairs, **shared, **LEARNS), finetune.probe(pairs, **shared)]
    runs += [finetune.blend(runs, method="mean"), finetune.stack(runs)]
    for run in runs:
        assert run.metrics["baseline"] == 0.5 and 0.7 < run.metrics["cv"] < 1
        alone = run.predict(new.rename(columns={"text": "a"})[["a", "topic"]])
        named = run.predict(new, text="text")
        np.testing.assert_allclose(named["score"], alone["score"], atol=1e-5)
        batch = finetune.Scorer(run.path)({"b": list(new["text"]), "topic": list(new["topic"])})
        np.testing.assert_allclose(batch["score"], alone["score"], atol=1e-5)
        assert list(alone) == ["id", "score"] and stats.spearmanr(alone["score"], new["score"])[0] > 0.6
        forth, back = (
            run.predict(new.assign(a=new[a], b=new[b]))["first_wins"] for a, b in (("text", "other"), ("other", "text"))
        )
        np.testing.assert_allclose(forth + back, 1, atol=1e-4)

    leaky = pairs.assign(id="new " + pairs["id"], b=tiny.labelled(120, seed=3)["text"])
    with pytest.raises(finetune.UserError, match="CV score would be too good"):
        finetune.train(leaky, **shared, **{"model.init_from": runs[0].path, "cv.seed": 1})


def stacked(rows, **settings):
    return finetune.stack([finetune.probe(rows, **settings)])


@pytest.mark.parametrize("command", [finetune.train, finetune.probe, stacked])
def test_swapping_the_columns_swaps_the_targets(shared, command):
    run, new = command(tiny.labelled(60), **shared, **TASKS["preference"]), tiny.labelled(5, seed=1)
    forth, back = run.predict(new), run.predict(new.assign(text=new["other"], other=new["text"]))
    assert not np.allclose(forth["wins"], forth["loses"], atol=1e-5)
    np.testing.assert_allclose(forth[["wins", "loses", "ties"]], back[["loses", "wins", "ties"]], atol=1e-6)


@pytest.mark.parametrize(("command", "changes"), [(finetune.train, LEARNS), (finetune.probe, {})])
def test_a_feature_may_be_a_category(shared, command, changes):
    rows = tiny.table(80).assign(rater=["kind", "harsh"] * 40, score=[5.0, 1.0] * 40)
    run = command(rows, "text", "score", features=["rater"], **shared, **changes)
    found = run.predict(tiny.table(3, seed=1).assign(rater=["kind", "harsh", "unknown"]))["score"]
    assert found[0] > 4 > found[2] > 2 > found[1]
    with pytest.raises(finetune.UserError, match=r"not a number.*data\.categories"):
        command(rows.assign(rater=["1", "2", "3", "x"] * 20), "text", "score", features=["rater"], **shared)


def test_a_blend_of_ranks_ignores_the_members_scales_and_a_texts_neighbours(shared):
    rows, test = tiny.table(200, longest=10), tiny.table(9, seed=1)
    ours = finetune.probe(rows, "text", "score", test=test, metric="spearman", **shared)
    Path("wild").mkdir()
    guess = rows["score"] + np.random.default_rng(0).normal(0, 0.5, 200)
    ours.oof.assign(pred_score=1000 * guess).to_csv("wild/oof.csv", index=False)
    expected = stats.spearmanr(ours.oof["pred_score"].rank() + guess.rank(), rows["score"])[0]
    assert finetune.blend([ours, "wild"], method="rank").metrics["cv"] == pytest.approx(expected, abs=0.01)

    blend = finetune.blend(
        [
            ours,
            finetune.probe(rows, "text", "score", test=test, metric="spearman", **shared, **{"embed.pooling": "max"}),
        ],
        method="rank",
    )
    np.testing.assert_allclose(blend.predict(test[:1])["score"], blend.submission["score"][:1], atol=1e-4)


def test_a_row_of_weight_zero_makes_no_grade_and_any_member_of_grades_makes_a_blend_of_them(shared):
    rows = tiny.labelled(40).assign(weight=[0] + [1] * 39)
    rows.loc[0, "grade"] = 999
    run = finetune.probe(rows, weight="weight", **shared, **TASKS["grades"])
    assert max(run.thresholds()[0]["grades"]) <= 5 and run.metrics["cv"] > 0.3

    runs = [
        finetune.probe(rows[1:], "text", "grade", metric="qwk", task=task, **shared)
        for task in ("regression", "grades")
    ]
    assert finetune.blend(runs).task.name == "grades"


@pytest.mark.parametrize("names", [("<", "=", ">"), (0, 1, 10)])
def test_classes_come_back_as_they_were_given(shared, names):
    rows = tiny.labelled(40)
    rows["level"] = rows["level"].map(dict(zip(("low", "mid", "high"), names, strict=True)))
    run = finetune.probe(rows, test=rows[:20], metric="accuracy", **shared, **TASKS["classes"])
    assert finetune.blend([run]).metrics["cv"] == run.metrics["cv"]
    for found in (run.submission, run.predict(rows[:20])):
        assert (found["level"] == rows["level"][:20]).mean() == pytest.approx(run.metrics["test"])


def test_a_block_of_zeros_hides_the_test_rows_classes(shared):
    test = tiny.labelled(4, seed=1).assign(wins=0, loses=0, ties=0)
    assert finetune.probe(tiny.labelled(24), test=test, **shared, **TASKS["preference"]).metrics["test"] is None


def test_honest_teachers_of_connected_pairs_are_not_taken_for_leaks(shared):
    texts, (first, second) = tiny.table(30), np.random.default_rng(0).integers(30, size=(2, 120))
    a, b = (texts.take(each).reset_index(drop=True) for each in (first, second))
    rows = pd.DataFrame({"id": range(120), "text": a["text"], "other": b["text"], "wins": a["score"] > b["score"]})
    shared |= TASKS["comparisons"]
    teacher = finetune.blend([finetune.probe(rows, **shared)])
    assert (teacher.oof["fold"] < 0).any()
    for _ in range(2):
        taught = {"pseudo.teachers": [teacher.path], "pseudo.pool": tiny.labelled(4, seed=1), "train.epochs": 1}
        teacher = finetune.train(rows, **shared, **taught)
    assert teacher.complete
