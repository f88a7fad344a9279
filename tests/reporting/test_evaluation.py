"""`evaluate`, and the intervals and novelty that it shares with `predict`, on real runs and their exports."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn import metrics as reference

import finetune
from finetune import cli
from finetune.errors import UserError
from finetune.metrics import apply_thresholds, fit_thresholds
from tests import tiny

TRAIN, NEW = tiny.labelled(60, longest=90), tiny.labelled(30, seed=1, longest=90)


@pytest.fixture(scope="module")
def shared(backbone):
    return {"id": "id", "model.backbone": backbone(), "cv.folds": 2}


@pytest.fixture(scope="module")
def probe(shared, tmp_path_factory):
    return finetune.probe(
        TRAIN, "text", ["score", "size"], test=NEW, out=tmp_path_factory.mktemp("a") / "run", **shared
    )


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_score_is_that_of_the_predictions_and_stands_beside_the_cv_score(probe, capsys):
    NEW.to_csv("new.csv", index=False)
    assert cli.main(["evaluate", f"run={probe}", "input=new.csv", "by=topic", "output=figures.json"]) == 0
    found, predictions = json.loads(Path("figures.json").read_text()), probe.predict(NEW, interval=0.9)
    each = reference.root_mean_squared_error(
        NEW[["score", "size"]], predictions[["score", "size"]], multioutput="raw_values"
    )
    assert [line["score"] for line in found["scores"][:3]] == pytest.approx([each.mean(), *each], rel=1e-4)
    assert found["low"] < found["score"] < found["high"] and found["cv"] == probe.metrics["cv"]
    assert found["baseline"] == pytest.approx(NEW[["score", "size"]].std(ddof=0).mean())
    inside = NEW["score"].between(predictions["score_low"], predictions["score_high"])
    assert (found["coverage"][1]["part"], found["coverage"][1]["covered"]) == ("score", pytest.approx(inside.mean()))
    assert len(found["slices"]) == 10 and "topic 3" in capsys.readouterr().out


def test_rows_that_were_trained_on_are_named_and_left_out(probe, capsys):
    longest = TRAIN["text"][TRAIN["text"].str.len().idxmax()]
    copies = [TRAIN["text"][0], TRAIN["text"][1].upper().replace(".", "!"), "Well, " + longest]
    rows = pd.concat([TRAIN[:3].assign(id=["x", "y", "z"], text=copies), NEW.assign(id=TRAIN["id"][:30])])
    for run in (probe, finetune.export(probe, out="bundle")):
        found = finetune.evaluate(run, rows)
        assert (found.trained_on, found.rows) == (["x", "y", "z"], 30)
        assert (
            found.score == pytest.approx(probe.metrics["test"], rel=1e-4) and '"x", "y", "z"' in capsys.readouterr().out
        )
        with pytest.raises(UserError, match="trained on all 60 labelled rows"):
            finetune.evaluate(run, TRAIN)
    Path("bundle/trained-on.safetensors").unlink()
    assert finetune.evaluate("bundle", rows).rows == 33 and "is scored too" in capsys.readouterr().out


def test_a_teacher_s_rows_count_as_trained_on_even_once_it_is_gone(probe, shared):
    shutil.copytree(probe, "teacher")
    own = tiny.table(10, seed=5)
    taught = {"pseudo.teachers": "teacher", "pseudo.pool": NEW[:5], "cv.folds": 0, "train.epochs": 1}
    student = finetune.train(own, "text", ["score", "size"], **shared | taught)
    rows = pd.concat([TRAIN[:2], own[:1], NEW])
    assert finetune.evaluate(student, rows).trained_on == ["0-000", "0-001", "5-000"]
    shutil.rmtree("teacher")
    assert finetune.evaluate(student, rows).trained_on == ["0-000", "0-001", "5-000"]


def test_rows_behind_a_starting_point_count_whatever_its_columns_and_format(shared, capsys):
    quick, own = (
        shared | {"cv.folds": 0, "train.epochs": 1, "train.max_length": 32, "pooling": "stock"},
        tiny.table(8, seed=5),
    )
    rows = pd.concat([TRAIN[:20], NEW[:6]])

    def left_out(text, **start):
        return finetune.evaluate(
            student := finetune.train(own, text, "score", **quick | start), rows
        ).trained_on, student

    both, one = (finetune.train(TRAIN[:20], text, "score", **quick) for text in (["topic", "text"], "text"))
    model, bundle = finetune.export(one, format="transformers", out="model"), finetune.export(one, out="bundle")
    starts = [{"model.init_from": both}, {"model.backbone": bundle / "full-0/backbone"}, {"model.backbone": model}]
    assert [left_out("text", **start)[0] for start in starts] == [TRAIN["id"][:20].tolist()] * 3

    student = left_out(["topic", "text"], **{"model.init_from": one})[1]
    shutil.rmtree(one)
    assert finetune.evaluate(student, rows).trained_on == TRAIN["id"][:20].tolist()
    shutil.rmtree(model / "finetune-records")
    assert len(left_out("text", **starts[2])[0]) == 8 and "only a sample" in capsys.readouterr().out


def test_many_near_copies_of_one_training_text_are_all_left_out(probe):
    longest = TRAIN["text"][TRAIN["text"].str.len().idxmax()]
    copies = NEW[:15].assign(text=[f"Name {each}, {longest}" for each in range(15)])
    assert finetune.evaluate(probe, pd.concat([copies, NEW[15:]])).trained_on == copies["id"].tolist()


def test_kappa_for_a_regression_is_cut_by_its_own_rows(shared):
    run, rows = finetune.probe(TRAIN, "text", "grade", **shared), NEW[NEW["grade"] > 2]
    cuts = fit_thresholds(run.oof["grade"].to_numpy(), run.oof["pred_grade"].to_numpy())
    grades = apply_thresholds(cuts, run.predict(NEW)["grade"].to_numpy())
    found = finetune.evaluate(run, NEW.assign(grade=NEW["grade"].clip(3)), metric="qwk")
    expected = reference.cohen_kappa_score(NEW["grade"].clip(3), grades, weights="quadratic", labels=range(1, 6))
    assert grades.min() < 3 and found.score == pytest.approx(expected)
    with pytest.raises(UserError, match="no thresholds"):
        finetune.evaluate(finetune.export(run, out="bundle"), rows, metric="qwk")


def test_columns_may_have_other_names_lie_in_another_table_or_lack_labels(probe, capsys):
    people = NEW[["id", "topic"]].assign(score_a=NEW["grade"], score_b=NEW["grade"] + 1)
    settings = {"by": "topic", "raters": ["score_a", "score_b"]}
    expected = finetune.evaluate(probe, NEW.merge(people), **settings)
    renamed = NEW[["id", "text", "score", "size"]].set_axis(["key", "body", "a", "b"], axis=1)
    found = finetune.evaluate(
        probe,
        renamed,
        id="key",
        text="body",
        targets=["a", "b"],
        data=people[::-1].rename(columns={"id": "key"}),
        **settings,
    )
    for name in ("scores", "slices", "raters"):
        pd.testing.assert_frame_equal(getattr(found, name), getattr(expected, name))

    found = finetune.evaluate(
        probe, NEW.drop(columns="size").assign(score=NEW["score"][5:]), by="topic", data=people[:20]
    )
    assert found.rows == 25 and found.slices.set_index("slice")["rows"]["(empty)"].tolist() == [10, 10]
    assert 'No row has a label for "size"' in capsys.readouterr().out and found.cv == probe.metrics["targets"]["score"]

    found = finetune.evaluate(probe, NEW, by=["level", "topic"], data=people.assign(topic="one", id=people["id"] + " "))
    assert set(found.slices["slice"]) == {"(all rows)", "one", *NEW["level"]}
    found = finetune.evaluate(probe, renamed, text="body", targets=["a", "b"], by="c", data=renamed.assign(c="one"))
    assert set(found.slices["slice"]) == {"(all rows)", "one"}


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (NEW[["id", "text"]], {}, 'no labels in a column "score"'),
        (NEW.assign(score=-1, size=-1), {}, "only a filler"),
        (NEW.assign(score="n/a?"), {}, '"score" is "n/a\\?"'),
        (NEW.assign(id="same"), {}, "repeated"),
        (NEW, {"by": "topics"}, 'Did you mean "topic".*name that in data'),
        (NEW, {"by": "topic", "data": TRAIN}, "none of the rows' ids"),
        (NEW, {"data": NEW}, "data does nothing"),
        (NEW, {"raters": "grade"}, "two columns or more"),
        (NEW, {"targets": "score"}, "Name one for each"),
        (NEW, {"targets": ["score", "sise"]}, 'no labels in a column "sise"'),
        (NEW, {"interval": 90}, "write interval=0.9"),
        (NEW, {"interval": 0.999}, "at least 999 held-out labels"),
        (NEW, {"metric": "f1"}, "cannot score"),
        (NEW, {"output": "a.csv"}, "finetune predict"),
        (NEW, {"worst": 3}, "without a page"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(probe, rows, settings, message):
    with pytest.raises(UserError, match=message):
        finetune.evaluate(probe, rows, **settings)


def test_a_run_s_own_file_is_not_written_over(probe):
    with pytest.raises(UserError, match="did not write there"):
        finetune.evaluate(probe, NEW, output=probe.path / "metrics.json")


@pytest.mark.parametrize("name", tiny.TASKS)
def test_every_task_answers_every_question_as_a_run_and_as_each_export(shared, name):
    pytest.importorskip("onnxruntime")
    settings = (
        shared | tiny.TASKS[name] | {"train.epochs": 1, "train.lr": 3e-3, "train.head_lr": 1e-2, "train.max_length": 48}
    )
    run = finetune.refit(finetune.train(TRAIN, test=NEW, out="folds", **settings))
    formats = ["bundle", *["transformers", "onnx"] * (name != "preference")]
    votes = NEW[["wins", "loses", "ties"]].idxmax(axis=1) if name == "preference" else NEW[run.task.targets[0]]
    rows = pd.concat([NEW.assign(r1=votes, r2=votes), TRAIN[:1]])
    expected, reasons = run.predict(NEW, interval=0.8, novelty=True), run.explain(NEW[:2])
    more = {"grades": ["grade_low", "grade_high"], "classes": ["level_set"], "comparisons": ["wins_low", "wins_high"]}
    assert list(expected) == [*run.submission, *more.get(name, ["wins_set", "loses_set", "ties_set"]), "novelty"]
    assert list(reasons)[-len(run.task.outputs) :] == run.task.outputs
    for each in [run.path, *(finetune.export(run, out=format, format=format) for format in formats)]:
        opened = finetune.load(each)
        pd.testing.assert_frame_equal(opened.predict(NEW, interval=0.8, novelty=True), expected, atol=1e-4)
        pd.testing.assert_frame_equal(opened.explain(NEW[:2]), reasons, atol=1e-4)
        found = finetune.evaluate(each, rows, by="topic", raters=["r1", "r2"], output="page.html")
        assert (found.score, found.cv) == pytest.approx((run.metrics["test"], run.metrics["cv"]), abs=1e-4)
        assert found.trained_on == ["0-000"] and found.raters["human"][0] == 1
        assert [int(each.sum().sum()) for each in found.confusion.values()] == [30] * (name != "comparisons")
    page = finetune.report("folds", by="topic", data=TRAIN).read_text()
    assert 'id="slices"' in page and 'id="coverage"' in page and ('id="confusion"' in page) == (name != "comparisons")
    finetune.explain(run, NEW[:2], output="reasons.html")
    assert Path("reasons.html").read_text().count("<mark style") == len(reasons)
    if name == "comparisons":
        for each in (run, opened):
            assert list(each.predict(["clear. vague"], novelty=True)) == ["id", "score", "novelty"]
            assert list(each.explain(["clear. vague"]))[-1] == "score"
        with pytest.raises(UserError, match="interval needs pairs"):
            run.predict(["clear"], interval=0.8)


def test_an_export_s_records_hold_no_label_and_no_trace_of_the_rows_order(probe, shared):
    turned = finetune.probe(TRAIN[::-1], "text", ["score", "size"], **shared)
    ours, theirs = (
        sorted(finetune.export(run, out=name).glob("*.safetensors")) for name, run in (("a", probe), ("b", turned))
    )
    assert [file.stem for file in ours] == ["intervals", "novelty", "trained-on"]
    for file, other in zip(ours, theirs, strict=True):
        for name, array in load_file(file).items():
            assert not np.isin(TRAIN["score"][TRAIN["score"] % 1 > 0], array).any()
            np.testing.assert_allclose(array, load_file(other)[name], rtol=1e-3)


def test_without_folds_the_labelled_test_rows_give_the_intervals(shared):
    run = finetune.probe(TRAIN, "text", "score", test=pd.concat([NEW, TRAIN[:9]]), **shared | {"cv.folds": 0})
    errors, found = np.sort(abs(run.submission["score"][:30] - NEW["score"])), run.predict(NEW[:1], interval=0.9)
    assert (found["score_high"] - found["score"])[0] == pytest.approx(errors[27])

    run = finetune.probe(TRAIN, "text", "score", **shared | {"cv.folds": 0})
    for each, message in ((run, "neither folds nor labelled test rows"), (finetune.export(run, out="a"), "lacks")):
        assert finetune.evaluate(each, NEW).coverage is None
        with pytest.raises(UserError, match=message):
            finetune.load(each).predict(NEW, interval=0.9)


def test_a_column_that_would_replace_a_prediction_is_refused(shared):
    run = finetune.probe(TRAIN.assign(novelty=TRAIN["score"]), "text", "novelty", **shared)
    with pytest.raises(UserError, match='two columns "novelty"'):
        run.predict(NEW, novelty=True)


def test_free_numbers_as_labels_for_grades_are_named_and_make_no_confusion_matrix(shared, capsys):
    run = finetune.probe(TRAIN, **shared, **tiny.TASKS["grades"])
    found = finetune.evaluate(run, tiny.table(150, seed=4).assign(grade=np.linspace(1.01, 4.9, 150)))
    assert found.confusion == {} and "such as 1.01, are not among the run's grades" in capsys.readouterr().out


def test_a_refit_and_its_export_still_resample_the_groups(shared, capsys):
    train, new = (each.assign(school=np.arange(len(each)) % count) for each, count in ((TRAIN, 6), (NEW, 10)))
    run = finetune.train(train, "text", "score", **shared, **{"cv.group": "school", "train.epochs": 1})
    finetune.evaluate(run, new)
    assert '6 of these 10 groups in "school" were also in training' in capsys.readouterr().out
    for each in (final := finetune.refit(run, tiny.table(4, seed=9)), finetune.export(final, out="bundle")):
        assert finetune.evaluate(each, new).novel is not None
        assert 'resamples of the 10 groups in "school"' in capsys.readouterr().out
