"""Ways in which a score could lie, each through the public commands."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import finetune
from tests import tiny
from tests.disguises import DISGUISES, essays

QUICK = {"train.epochs": 1}


@pytest.fixture
def shared(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"id": "id", "text": "text", "targets": "score", "model.backbone": backbone(), "cv.folds": 2}


def noise(count=40, seed=0):
    """Labels that have nothing to do with the texts. A tiny model reads the opening, which no disguise changes."""
    openings = tiny.table(count, seed, longest=16)["text"].str.replace(r"\W+", " ", regex=True)
    texts = [f"{opening} {rest}" for opening, rest in zip(openings, essays(count, seed), strict=True)]
    labels = np.random.default_rng(seed).normal(size=count)
    return pd.DataFrame({"id": [f"{seed}-{row}" for row in range(count)], "text": texts, "score": labels})


def disguised(rows, name):
    return rows.assign(id=rows["id"] + name, text=rows["text"].map(DISGUISES[name]))


def test_shuffled_labels_with_disguised_copies_show_no_skill_in_any_command(shared, capsys):
    rows = noise(80)
    rows = pd.concat([rows, *(disguised(rows, name) for name in DISGUISES)], ignore_index=True)
    shared |= {"metric": "pearson"}
    memorising = {"train.max_length": 6, "train.epochs": 6, "train.lr": 3e-3, "train.batch_size": 32}
    probing = {"embed.max_length": 6, "head.kind": "kernel"}
    runs = [finetune.train(rows, out="a", **shared, **memorising), finetune.probe(rows, out="b", **shared, **probing)]
    pool = {"pseudo.pool": disguised(rows[:80], "reworded")[["text"]], "pseudo.teachers": ["b"]}
    runs += [finetune.train(rows, out="c", **shared, **memorising, **pool), finetune.rescore("a", max_length=7)]
    runs += [finetune.blend(runs), finetune.stack(runs)]
    assert max(run.metrics["cv"] for run in runs) < 0.3
    assert (runs[0].oof["fold"].to_numpy().reshape(-1, 80).std(0) == 0).all()
    assert runs[2].metrics["models"]["fold-0"]["pool_rows"] == 40

    parted = rows.assign(part=np.random.default_rng(0).integers(2, size=len(rows)))
    shared |= {"cv.column": "part"}
    del shared["cv.folds"]
    assert finetune.probe(parted, out="leaky", **shared, **probing).metrics["cv"] > 0.6  # So the copies would tell.
    finetune.train(parted, dry_run=True, **shared, **memorising | QUICK)
    assert "Duplicates: 400 rows" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["case", "reworded"])
def test_an_ancestor_that_saw_copies_of_the_scored_rows_is_refused(shared, name):
    rows, shared = noise(16), shared | {"train.max_length": 8}
    finetune.train(rows, out="first", **shared | QUICK | {"cv.folds": 0})
    finetune.train(noise(8, 1), out="second", **shared | QUICK | {"cv.folds": 0, "model.init_from": "first"})
    finetune.export("second", out="bundle")
    shutil.copytree("bundle/full-0/backbone", "uploaded")
    routes = [
        {"model.init_from": "first"},
        {"model.init_from": "second"},
        {"pseudo.teachers": ["first"], "pseudo.pool": noise(4, 2)},
        *({"model.backbone": each} for each in ("first/full-0/backbone", "bundle/full-0/backbone", "uploaded")),
    ]
    for route in routes:
        with pytest.raises(finetune.UserError, match="CV score would be too good"):
            finetune.train(disguised(rows, name), **shared | QUICK | route)
    del shared["train.max_length"]
    with pytest.raises(finetune.UserError, match="CV score would be too good"):
        finetune.probe(disguised(rows, name), **shared | routes[-1])
    assert finetune.probe(noise(8, 3), **shared | routes[-1]).complete
    assert not any(b"text" in each.read_bytes() for each in Path("bundle").rglob("fitted-sample.json"))


def test_a_row_of_weight_zero_has_no_say(shared):
    rows = tiny.table(21).assign(weight=[0.0] + [1.0] * 20, part=[-1] + [0, 1] * 10)
    shared |= QUICK | {"cv.column": "part", "weight": "weight"}
    del shared["cv.folds"]
    usual, wild = (finetune.train(rows.assign(score=[first, *rows["score"][1:]]), **shared) for first in (3, 999))
    np.testing.assert_array_equal(wild.oof["pred_score"], usual.oof["pred_score"])


@pytest.mark.parametrize(("filler", "metric"), [(-1, "mcrmse"), (-1, "accuracy"), (999, "mcrmse")])
def test_hidden_test_labels_are_not_scored(shared, filler, metric):
    rows = tiny.table(12).assign(score=[0, 1] * 6)
    run = finetune.probe(rows, test=tiny.table(4, 1).assign(score=filler), metric=metric, **shared)
    assert run.metrics["test"] is None and len(run.submission) == 4


def test_train_checks_the_test_labels_against_the_metric(shared):
    rows = tiny.table(12).assign(score=[0, 1] * 6)
    with pytest.raises(finetune.UserError, match=r"data\.test.*labels of 0 or 1"):
        finetune.train(rows, test=tiny.table(4, 1), metric="log_loss", **shared)


def test_the_training_labels_decide_between_one_choice_and_several(shared):
    rows = tiny.table(24).assign(a=[1, 1, 0, 0] * 6, b=[1, 0, 1, 0] * 6)
    test = tiny.table(6, 1).assign(a=[1, 0] * 3, b=[0, 1] * 3)
    run = finetune.probe(rows, test=test, metric="log_loss", **shared | {"targets": ["a", "b"]})
    chances, labels = run.submission[["a", "b"]].to_numpy(), test[["a", "b"]].to_numpy()
    assert run.metrics["test"] == pytest.approx(-np.log(np.where(labels, chances, 1 - chances)).mean())


def foreign(name, rows, predictions, test=None):
    Path(name).mkdir()
    rows.assign(pred_score=predictions).to_csv(f"{name}/oof.csv", index=False)
    if test is not None:
        pd.DataFrame({"id": range(len(test)), "score": test}).to_csv(f"{name}/submission.csv", index=False)
    return name


def graded(count, folds, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(1, 6, count)
    return pd.DataFrame({"id": range(count), "fold": np.arange(count) % folds, "score": labels}), random


def test_a_blend_of_one_member_has_that_members_thresholds(shared):
    rows, random = graded(100, 5, 0)
    # The second is the better on four folds, so a model of the nested score takes it, and the final one does not.
    errors = random.normal(size=(2, 100)) * [np.full(100, 0.4), np.where(rows["fold"] == 0, 3, 0.1)]
    runs = [
        foreign(name, rows, rows["score"] + error + shift)
        for name, error, shift in zip("ab", errors, (0, 2), strict=True)
    ]
    blend, alone = (finetune.blend(each, method="best", metric="qwk") for each in (runs, runs[:1]))
    assert blend.metrics["weights"]["a"] == {"score": 1}
    assert not blend.oof.equals(alone.oof)
    assert blend.metrics["thresholds"] == alone.metrics["thresholds"]


def test_members_may_differ_in_rows_that_are_never_scored(shared):
    rows = tiny.table(20).assign(part=[0, 1] * 10)
    more = pd.concat([rows, tiny.table(5, 1).assign(part=-1)])
    shared |= {"cv.column": "part", "test": tiny.table(3, 2)}
    del shared["cv.folds"]
    runs = [finetune.probe(each, **shared) for each in (more, rows)]
    blend = finetune.blend(runs, method="mean")
    np.testing.assert_allclose(blend.oof["pred_score"], sum(run.oof["pred_score"][:20] for run in runs) / 2)
    assert len(finetune.stack(runs).oof) == 20


@pytest.mark.parametrize("column", ["text", "essay"])
def test_members_whose_test_rows_share_ids_but_not_texts_are_refused(shared, column):
    rows, test = tiny.table(12), tiny.table(4, 1)
    first = finetune.probe(rows, test=test, **shared)
    rows, test = (each.rename(columns={"text": column}) for each in (rows, test))
    tests = [test.assign(**{column: texts}) for texts in (test[column].str.upper(), tiny.table(4, 2)["text"])]
    same, other = (finetune.probe(rows, test=each, **shared | {"text": column}) for each in tests)
    assert len(finetune.blend([first, same], method="mean").submission) == 4
    with pytest.raises(finetune.UserError, match="other test texts"):
        finetune.blend([first, other], method="mean")


def test_a_member_that_only_predicts_its_training_mean_cannot_ruin_a_stack(shared):
    for seed in range(8):
        rows, random = graded(100, 2, seed)
        truth = rows["score"].to_numpy()
        weak = 3 + 0.2 * rows["fold"] + 1e-3 * (truth + random.normal(size=100))
        runs = [foreign(f"weak{seed}", rows, weak), foreign(f"good{seed}", rows, truth + random.normal(size=100))]
        found = finetune.stack(runs).metrics
        assert found["cv"] < min(found["baseline"], 1.1)
