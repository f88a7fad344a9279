"""Pseudo-labels and staged training, and the leaks that they must not have."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune.config.data import CrossValidation
from finetune.errors import UserError
from finetune.runs.lineage import Ancestor
from finetune.runs.splits import Tables
from finetune.training import teachers as pseudo
from tests import tiny


def taught(trained, teachers, pool, *overrides, **values):
    return trained(
        *overrides, **{"pseudo.pool": pool, "pseudo.teachers": [str(each.path) for each in teachers]}, **values
    )


def test_shuffled_labels_give_no_skill_unless_the_teacher_is_averaged_over_folds(trained, monkeypatch):
    rows = tiny.table(64, longest=12)
    rows["score"] = np.random.default_rng(0).permutation(rows["score"])
    pool = pd.DataFrame({"text": rows["text"] + " the"})  # Near copies, which no check on equal texts can catch.
    options = {"train": rows, "targets": ["score"], "train.epochs": 25, "train.lr": 3e-3, "train.batch_size": 16}
    teacher = trained(**options)
    honest = taught(trained, [teacher], pool, **options).metrics
    assert honest["cv"] > honest["baseline"]

    label_pool = pseudo.label_pool
    monkeypatch.setattr(
        "finetune.training.train.label_pool", lambda *a: dict.fromkeys(a[2], np.mean([*label_pool(*a).values()], 0))
    )
    leaky = taught(trained, [teacher], pool, **options).metrics
    assert leaky["cv"] < min(leaky["baseline"], 0.85 * honest["cv"])


@pytest.mark.parametrize("stage", ["mixed", "first"])
def test_the_pool_leaves_out_validation_texts_and_its_shift_is_reported(trained, stage):
    teachers, pool = [trained(), trained("seed=1")], pd.concat([tiny.table(10, seed=1), tiny.table()])[["text"]]
    student = taught(trained, teachers, pool, f"pseudo.stage={stage}")
    summary, rows = student.metrics["models"]["fold-0"], student.rows
    assert summary["pool_rows"] == 10 + (rows["fold"] != 0).sum()
    assert not np.allclose(tiny.predictions(student), tiny.predictions(teachers[0]), atol=1e-4)
    from finetune.inference.predictor import PredictOptions, predictor_for

    labels = np.mean([predictor_for(each, PredictOptions()).predict(pool, "fold-0") for each in teachers], axis=0)
    assert summary["pool_shift"]["score"] == pytest.approx(
        labels[:, 0].mean() - rows["score"][rows["fold"] != 0].mean()
    )


@pytest.mark.parametrize("overrides", [["cv.seed=5"], ["cv.folds=0"], ["train.evals_per_epoch=2", "train.keep=best"]])
def test_an_ancestor_that_saw_the_scored_rows_is_refused(trained, overrides):
    ancestor = trained(*overrides)
    with pytest.raises(UserError, match=r"pseudo\.teachers: .* scored on"):
        taught(trained, [ancestor], tiny.table(5, seed=1))
    with pytest.raises(UserError, match=r"model\.init_from: .* scored on"):
        trained(f"model.init_from={ancestor.path}")


def test_a_leak_is_followed_through_generations_and_other_text_columns(trained):
    grandparent = trained("cv.folds=0")
    parent = trained("cv.folds=0", f"model.init_from={grandparent.path}", train=tiny.table(seed=1))
    wider = trained("cv.folds=0", text=["text", "topic"])
    for ancestor, text in ((parent, "text"), (grandparent, ["text", "topic"]), (wider, "text")):
        with pytest.raises(UserError, match="scored on"):
            trained(f"model.init_from={ancestor.path}", text=text)


def test_a_teacher_blend_is_checked_through_its_members(trained, tmp_path):
    blend = finetune.blend([trained("cv.seed=5"), trained("cv.seed=5", "seed=1")], out=tmp_path / "blend")
    with pytest.raises(UserError, match="scored on"):
        taught(trained, [blend], tiny.table(5, seed=1))
    assert taught(trained, [blend], tiny.table(5, seed=1), "cv.seed=5").complete


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_each_fold_starts_from_its_own_weights(trained, adapter):
    first = trained("train.epochs=3", adapter=adapter)
    still = trained(f"model.init_from={first.path}", "train.lr=1e-12", "train.head_lr=1e-12", adapter=adapter)
    np.testing.assert_allclose(tiny.predictions(still), tiny.predictions(first), atol=1e-5)
    other_head = trained(
        f"model.init_from={first.path}",
        "pooling=attention",
        targets=["score"],
        adapter=adapter,
        **{"cv.from_run": str(first.path), "cv.folds": None},
    )
    assert other_head.complete
    assert (
        len(
            Ancestor(
                other_head, "", Tables(replace(first.data, train=first.rows), CrossValidation(2), "mae")
            ).fitted_keys("fold-0")
        )
        >= 20
    )


def test_a_start_with_another_backbone_or_adapter_is_refused(trained):
    first = trained()
    with pytest.raises(UserError, match="another backbone"):
        trained(f"model.init_from={first.path}", family="roberta")
    with pytest.raises(UserError, match=r"adapter\.kind=none"):
        trained(f"model.init_from={first.path}", "adapter=lora")
    with pytest.raises(UserError, match=r"model\.freeze_layers=0"):
        trained(f"model.init_from={trained('adapter=lora').path}", "adapter=lora", "model.freeze_layers=1")


def test_a_starts_backbone_may_move_but_not_change(trained, backbone, tmp_path, capsys):
    old, new = shutil.copytree(backbone(), tmp_path / "old"), tmp_path / "new"
    start = f"model.init_from={trained(f'model.backbone={old}').path}"
    old.rename(new)
    assert trained(start, f"model.backbone={new}", "model.reinit_layers=1").complete
    assert "with its head. model.reinit_layers=1 discards" in capsys.readouterr().out
    shutil.copytree(backbone(initializer_range=0.2), old)
    with pytest.raises(UserError, match="another backbone"):
        trained(start, f"model.backbone={old}")


def test_one_folds_backbone_cannot_serve_the_other_folds(trained):
    first = trained()
    setting = f"model.backbone={first.path / 'fold-0/backbone'}"
    with pytest.raises(UserError, match=r"model\.backbone: .* fold-1 is scored on.*model\.init_from"):
        trained(setting)
    with pytest.raises(UserError, match=r"is a run.*model\.init_from"):
        trained(f"model.backbone={first.path}")
    elsewhere = trained(setting, "cv.folds=0", train=tiny.table(seed=1))
    assert np.isin(first.fitted_keys("fold-0"), elsewhere.fitted_keys("full-0")).all()


def test_an_empty_pool_is_refused_and_one_that_a_fold_cannot_use_is_reported(trained, capsys):
    teacher = trained()
    with pytest.raises(UserError, match="no rows"):
        taught(trained, [teacher], tiny.table()[:0])
    taught(trained, [teacher], teacher.rows.query("fold == 0")[:3], "pseudo.stage=first")
    assert "fold-0: used 0 of the pool's 3 rows" in capsys.readouterr().out


def test_a_pool_is_joined_to_a_table_in_memory(trained):
    prompts = pd.DataFrame({"topic": [f"topic {k}" for k in range(4)], "prompt": ["story", "idea", "word", "point"]})
    options = {"join": prompts, "join_on": "topic", "text": ["text", "prompt"]}
    student = taught(trained, [trained(**options)], tiny.table(5, seed=1), **options)
    assert student.metrics["models"]["fold-0"]["pool_rows"] == 5


@pytest.mark.parametrize("out", ["runs/student", None])
def test_a_student_that_its_own_glob_matches_resumes(trained, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    teacher = trained(out="runs/teacher")
    options = {"pseudo.pool": tiny.table(5, seed=1), "pseudo.teachers": ["runs/*"], "out": out}
    begun, student = trained("cv.only=[0]", **options), trained(**options)
    assert student.path == begun.path
    assert [each.path for each in student.sources("teachers")] == [teacher.path]
