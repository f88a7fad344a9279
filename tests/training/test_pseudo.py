"""Pseudo-labels and staged training, and the leaks that they must not have."""

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune.errors import UserError
from finetune.training import pseudo
from finetune.training.ancestors import Ancestor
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
    monkeypatch.setattr(pseudo, "label_pool", lambda *a: dict.fromkeys(a[2], np.mean([*label_pool(*a).values()], 0)))
    leaky = taught(trained, [teacher], pool, **options).metrics
    assert leaky["cv"] < min(leaky["baseline"], 0.85 * honest["cv"])


@pytest.mark.parametrize("stage", ["mixed", "first"])
def test_the_pool_leaves_out_validation_texts_and_its_shift_is_reported(trained, stage):
    teachers, pool = [trained(), trained("seed=1")], pd.concat([tiny.table(10, seed=1), tiny.table()])[["text"]]
    student = taught(trained, teachers, pool, f"pseudo.stage={stage}")
    summary, rows = student.metrics["models"]["fold-0"], student.rows
    assert summary["pool_rows"] == 10 + (rows["fold"] != 0).sum()
    assert not np.allclose(tiny.predictions(student), tiny.predictions(teachers[0]), atol=1e-4)
    from finetune.predict.dispatch import predictor_for
    from finetune.predict.options import PredictOptions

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
    assert len(Ancestor(other_head, "", first.rows, first.data).fitted_keys("fold-0")) >= 20


def test_a_start_with_another_backbone_or_adapter_is_refused(trained):
    first = trained()
    with pytest.raises(UserError, match="another backbone"):
        trained(f"model.init_from={first.path}", family="roberta")
    with pytest.raises(UserError, match=r"adapter\.kind=none"):
        trained(f"model.init_from={first.path}", "adapter=lora")
