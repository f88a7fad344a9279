import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from finetune.errors import UserError
from finetune.inference.predictor import PredictOptions, predictor_for
from finetune.probes import probe as command
from finetune.probes.ridge import held_out_blocks
from finetune.runs.run import read_fitted
from finetune.tables.copies import Prints, text_keys
from tests import tiny
from tests.probes.probes import CHOICE, mentions, run_probe

HEADS = {
    "ridge": {},
    "kernel": {"head.kind": "kernel"},
    "nystrom": {"head.kind": "kernel", "head.exact_rows": 10, "head.landmarks": 40},
    "svr": {"head.kind": "svr", "head.scaling": "unit"},
}


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.*") if path.is_file()}


@pytest.mark.parametrize("head", HEADS)
def test_each_head_learns_and_predict_reproduces_its_files(tmp_path, backbone, head):
    changes = {"data.test": tiny.table(12, seed=1), "data.targets": ["score", "size"], "cv.full_fits": 1}
    run = run_probe(tmp_path, backbone(), tiny.table(120), changes | HEADS[head])
    oof, predictor = run.oof, predictor_for(run, PredictOptions())
    for target in ("score", "size"):
        assert (oof[f"pred_{target}"] - oof[target]).std() < 0.7 * oof[target].std()
    assert run.complete and run.metrics["test"] < run.metrics["baseline"]
    np.testing.assert_allclose(predictor.predict(run.test_rows), run.submission[["score", "size"]], rtol=1e-4)
    held_out = oof["fold"] == 1
    expected = oof.loc[held_out, ["pred_score", "pred_size"]]
    np.testing.assert_allclose(predictor.predict(run.rows[held_out], "fold-1"), expected, rtol=1e-3)
    assert {path.suffix for path in files(run.path)} == {".json", ".yaml", ".csv", ".parquet", ".safetensors"}


@pytest.mark.parametrize("head", HEADS)
def test_shuffled_labels_show_no_skill_even_with_duplicate_rows(tmp_path, backbone, head):
    rows = tiny.table(150)
    rows["score"] = np.random.default_rng(0).permutation(rows["score"])
    rows = pd.concat([rows, rows.assign(id=rows["id"] + "b")])
    scores = run_probe(tmp_path, backbone(), rows, HEADS[head]).metrics
    # Below 1 would be a leak. Well above 1 would be a penalty that duplicates had talked down.
    assert 0.98 < scores["cv"] / scores["baseline"] < 1.1


@pytest.mark.parametrize("head", HEADS)
def test_a_fold_model_is_the_same_whatever_its_held_out_rows_hold(tmp_path, backbone, head):
    rows = tiny.table(45).assign(part=np.arange(45) % 3, weight=np.linspace(1, 2, 45))
    other = rows.copy()
    other.loc[rows["part"] == 0, ["score", "size", "weight", "text"]] = [100.0, -5.0, 9.0, "zebra quartz"]
    changes = HEADS[head] | {"cv.column": "part", "data.features": "size", "data.weight": "weight"}
    runs = [run_probe(tmp_path / name, backbone(), each, changes) for name, each in (("a", rows), ("b", other))]
    first, second = (predictor_for(run, PredictOptions()).predict(rows, "fold-0") for run in runs)
    np.testing.assert_allclose(first, second, atol=1e-3)


def test_the_penalty_is_chosen_on_held_out_groups(tmp_path, backbone):
    """Each group's label is arbitrary, and its own letter gives it away: of use in the group, and nowhere else."""
    rows = tiny.table(120, longest=8)
    group = np.arange(120) % 20
    rows["topic"] = [f"{chr(98 + each)} " * 6 for each in group]
    rows = rows.assign(text=rows["topic"] + rows["text"], score=np.random.default_rng(0).normal(size=20)[group])
    runs = [
        run_probe(tmp_path, backbone(), rows, {"cv.folds": 4, "cv.group": by, "out": tmp_path / by})
        for by in ("topic", "id")
    ]
    grouped, ungrouped = (load_file(run.path / "fold-0/head.safetensors")["penalty"] for run in runs)
    assert grouped > 30 * ungrouped


def test_groups_that_share_a_text_are_held_out_together():
    groups = np.repeat(np.arange(4), 2)
    assert list(held_out_blocks(np.array([0, 1, 1, 2, 3, 4, 5, 6]), groups)) == [0, 0, 0, 0, 1, 1, 2, 2]
    assert list(held_out_blocks(np.array([0, 1, 0, 2, 0, 3, 0, 4]), groups)) == list(groups)
    assert list(held_out_blocks(np.array([7, 9, 7]), np.zeros(3, int))) == [0, 1, 0]


def test_rows_with_no_weight_or_label_teach_nothing_and_are_still_predicted(tmp_path, backbone):
    rows = tiny.table(60).assign(part=np.arange(60) % 3, weight=1.0)
    rows.loc[:4, ["weight", "score"]] = [0.0, 1000.0]
    rows.loc[5:9, "score"] = np.nan
    rows.loc[::7, "size"] = np.nan
    changes = {"cv.column": "part", "data.weight": "weight", "data.features": "size"}
    whole, clean = (run_probe(tmp_path / str(skip), backbone(), rows[skip:], changes) for skip in (0, 10))
    assert whole.oof["pred_score"].notna().all()
    np.testing.assert_allclose(whole.oof["pred_score"][10:], clean.oof["pred_score"], atol=1e-3)


def test_each_model_records_its_training_rows(tmp_path, backbone):
    rows = tiny.table(30).assign(part=np.tile([-1, 1, 2], 10))
    run = run_probe(tmp_path, backbone(), rows, {"cv.column": "part", "cv.full_fits": 1})
    keys = np.column_stack([text_keys(rows, run.data), Prints.of(rows, ["text"]).keys])
    assert run.model_names == ["fold-1", "fold-2", "full-0"]
    assert set(run.fitted_keys("fold-2")) == set(keys[rows["part"] != 2].flat)
    assert set(run.fitted_keys("full-0")) == set(keys.flat)


def test_without_folds_one_model_on_all_rows_predicts(tmp_path, backbone):
    changes = HEADS["nystrom"] | {"data.test": tiny.table(5, seed=1), "head.landmarks": 9}
    alone = run_probe(tmp_path / "a", backbone(), tiny.table(), changes | {"cv.folds": 0})
    refit = run_probe(
        tmp_path / "b", backbone(), tiny.table(), changes | {"cv.full_fits": 1, "cv.predict_with": "full"}
    )
    assert alone.oof is None
    pd.testing.assert_frame_equal(alone.submission, refit.submission)


def test_the_same_command_does_nothing_or_finishes_the_run(tmp_path, backbone, monkeypatch):
    rows, changes = tiny.table(), HEADS["nystrom"] | {"head.landmarks": 9}
    whole = run_probe(tmp_path, backbone(), rows, changes)
    before = files(whole.path)
    run_probe(tmp_path, backbone(), rows, changes)
    with pytest.raises(UserError, match=r"head\.landmarks: 9 there, 8 now"):
        run_probe(tmp_path, backbone(), rows, changes | {"head.landmarks": 8})
    assert files(whole.path) == before

    def write_fitted(folder, keys, real=command.write_fitted):
        if (tmp_path / "killed/fold-0").exists():
            raise KeyboardInterrupt
        real(folder, keys)

    changes["out"] = tmp_path / "killed"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, "write_fitted", write_fitted)
        run_probe(tmp_path, backbone(), rows, changes)
    assert not (tmp_path / "killed/fold-1").exists()
    resumed = run_probe(tmp_path, backbone(), rows, changes)
    assert (resumed.path / "oof.csv").read_bytes() == (whole.path / "oof.csv").read_bytes()


def test_a_backbone_may_move_but_not_change(tmp_path, backbone):
    rows = tiny.table()
    shutil.copytree(backbone(), tmp_path / "here")
    run = run_probe(tmp_path, tmp_path / "here", rows)
    (tmp_path / "here").rename(tmp_path / "there")
    shutil.copytree(backbone("roberta"), tmp_path / "here")
    with pytest.raises(UserError, match="here, which has changed or is no longer there"):
        predictor_for(run, PredictOptions()).predict(rows)
    moved = run_probe(tmp_path, tmp_path / "there", rows)
    assert predictor_for(moved, PredictOptions()).predict(rows).shape == (40, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embed.layers": [4]}, "this backbone has 3 layers"),
        ({"embed.layers": [3, -1]}, "names a layer twice"),
        ({"head.kind": "kernel", "head.landmarks": 5}, "landmarks does nothing"),
        ({"model.backbone": "/no/such/backbone"}, "Could not read the config"),
        ({"embed.cache": f"{__file__}/cache"}, "Cannot write .* embed.cache"),
        ({"metric": "accuracy"}, "needs labels of 0 or 1"),
        ({"data.weight": "weight", "cv.group": "topic", "cv.folds": 4}, r'fold-\d has no label of "score"'),
        ({"head.kind": "svr"}, "SVR takes at most 20 training rows"),
        ({}, "Ridge takes at most 20 dimensions or 20 training rows"),
    ],
)
def test_a_mistake_is_refused_before_the_folder_is_made(tmp_path, backbone, monkeypatch, changes, message):
    monkeypatch.setattr(command, "LARGEST_MATRIX", 20)
    rows = tiny.table().assign(weight=np.arange(40) % 4 == 0)
    with pytest.raises(UserError, match=message):
        run_probe(tmp_path, backbone(), rows, changes)
    assert not (tmp_path / "run").exists()


def test_the_span_mlp_learns_to_choose_and_predict_reproduces_it(tmp_path, backbone):
    changes = CHOICE | {"data.test": mentions(9, seed=1), "head.mlp.batch_size": 8, "head.mlp.lr": 0.01}
    run = run_probe(tmp_path, backbone(), mentions(), changes | {"cv.full_fits": 2})
    assert run.metrics["cv"] < 0.3 * run.metrics["baseline"]
    predictor = predictor_for(run, PredictOptions())
    np.testing.assert_allclose(predictor.predict(run.test_rows), run.submission[["a", "b"]], atol=1e-5)
    assert not np.allclose(*(predictor.predict(run.test_rows, f"full-{seed}") for seed in (0, 1)))


def test_the_span_mlp_shows_no_skill_on_shuffled_labels(tmp_path, backbone):
    rows = mentions(240)
    rows[["a", "b"]] = np.random.default_rng(0).permutation(rows[["a", "b"]])
    scores = run_probe(tmp_path, backbone(), rows, CHOICE).metrics
    assert scores["cv"] > 0.98 * scores["baseline"]


def test_the_span_mlp_refuses_two_right_candidates(tmp_path, backbone):
    rows = mentions(12)
    rows.loc[4, ["a", "b"]] = 1
    with pytest.raises(UserError, match='at most one candidate, but the row with id "0-4"'):
        run_probe(tmp_path, backbone(), rows, CHOICE)


def test_a_backbone_that_was_fine_tuned_on_the_scored_rows_is_refused(tmp_path, trained):
    tuned = trained().path / "fold-0" / "backbone"
    with pytest.raises(UserError, match="CV score would be too good"):
        run_probe(tmp_path, tuned, tiny.table())
    assert not (tmp_path / "run").exists()
    run = run_probe(tmp_path, tuned, tiny.table(seed=5))
    assert set(read_fitted(tuned.parent)) < set(run.fitted_keys("fold-1"))
