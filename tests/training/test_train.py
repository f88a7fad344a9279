"""Whole runs on tiny random models."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel

import finetune
from finetune.errors import UserError
from finetune.model import regressor
from finetune.model.backbones.source import BackboneSource
from finetune.training import engine
from finetune.training.train import train
from tests import tiny


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_one_path_at_any_token_budget(trained, family):
    test = tiny.table(7, seed=1).assign(text=lambda rows: rows["text"] + " zebra")
    run = trained(family=family, test=test)
    np.testing.assert_allclose(
        tiny.predictions(trained("train.token_budget=30", family=family)), tiny.predictions(run), atol=1e-4
    )
    loaded = finetune.load(run.path)
    pd.testing.assert_frame_equal(loaded.predict(test), run.submission, rtol=1e-5)
    alone = loaded.predict([test["text"][3]])[["score", "size"]].to_numpy()
    np.testing.assert_allclose(alone, run.submission[["score", "size"]].to_numpy()[3:4], rtol=1e-5)
    _, report = AutoModel.from_pretrained(run.path / "fold-0" / "backbone", output_loading_info=True)
    assert all(key.startswith("pooler.") for key in report["missing_keys"])
    assert not report["unexpected_keys"]


def test_it_learns_and_shuffled_labels_show_no_skill(trained):
    rows = tiny.table(240)
    options = {"targets": ["score"], "train.epochs": 8, "train.lr": 3e-3, "train.layer_decay": 1}
    real = trained(train=rows, **options).metrics
    assert real["cv"] < 0.6 * real["baseline"]
    # Each text twice: a model that met a text's twin in training would remember its label.
    rows["score"] = np.random.default_rng(0).permutation(rows["score"])
    twins = pd.concat([rows[:120], rows[:120].assign(id=lambda rows: rows["id"] + "b")])
    shuffled = trained(train=twins, **options).metrics
    assert shuffled["cv"] > 0.98 * shuffled["baseline"]


@pytest.mark.parametrize("overrides", [[], ["loss=bce"], ["loss=arcface", "loss.arcface.classes=3"]])
def test_a_folds_labels_never_reach_its_model(trained, overrides):
    rows = tiny.table().assign(part=np.arange(40) % 2)
    options = {"cv.column": "part", "cv.folds": None}
    first = trained(*overrides, train=rows, **options).oof
    rows.loc[rows["part"] == 0, "score"] *= 50
    second = trained(*overrides, train=rows, **options).oof
    assert (first["pred_score"] == second["pred_score"]).tolist() == (rows["part"] == 0).tolist()


@pytest.mark.parametrize("family", ["deberta-v3", "roberta", "gemma"])
def test_training_only_the_used_rows_matches_dense_adamw(trained, monkeypatch, family):
    options = {
        "family": family,
        "test": pd.DataFrame({"id": ["a"], "text": ["clear zebra"]}),
        "train.weight_decay": 0.5,
    }
    sparse = trained(**options)
    monkeypatch.setattr(engine, "choose_trainable", lambda *arguments: None)
    dense = trained(**options)
    pd.testing.assert_frame_equal(sparse.submission, dense.submission, rtol=1e-5)
    tables = [
        AutoModel.from_pretrained(run.path / "fold-0/backbone").get_input_embeddings().weight for run in (sparse, dense)
    ]
    torch.testing.assert_close(*tables, atol=1e-5, rtol=0)


def test_folds_trained_apart_add_up_to_the_same_run(trained, tmp_path):
    whole = trained("model.reinit_layers=1", test=tiny.table(5, seed=1))
    options = {"test": tiny.table(5, seed=1), "out": tmp_path / "parts"}
    assert not trained("model.reinit_layers=1", "cv.only=[1]", **options).complete
    parts = trained("model.reinit_layers=1", "cv.only=[0]", **options)
    assert parts.complete
    for name in ("oof.csv", "submission.csv"):
        assert (parts.path / name).read_bytes() == (whole.path / name).read_bytes()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts}


def test_a_finished_run_and_another_identity_change_nothing(trained, monkeypatch):
    run = trained()
    before = files(run.path)
    monkeypatch.setattr(regressor, "load_backbone", None)
    assert trained(out=run.path).complete
    with pytest.raises(UserError, match=r"train\.warmup: 0\.1 there, 0\.5 now"):
        trained("train.warmup=0.5", out=run.path)
    with pytest.raises(UserError, match="training rows"):
        trained(train=tiny.table(seed=3), out=run.path)
    assert files(run.path) == before


def test_a_fold_that_another_process_holds_is_refused(trained):
    run = trained("cv.only=[0]")
    before = files(run.path)
    with run.lock("fold-1"), pytest.raises(UserError, match="Another process is working on fold-1"):
        trained(out=run.path)
    assert files(run.path) == before


def test_full_fits_stand_beside_or_instead_of_the_folds(trained):
    test = tiny.table(5, seed=1)
    folds, both, full, alone = (
        trained(*overrides, test=test).submission["score"]
        for overrides in ([], ["cv.full_fits=2"], ["cv.full_fits=2", "cv.predict_with=full"], ["cv.folds=0"])
    )
    np.testing.assert_allclose(both, (folds + full) / 2)
    assert not np.allclose(full, alone)  # The second full fit has its own seed.


def test_the_best_checkpoint_and_early_stopping_are_recorded(trained):
    rows = tiny.table(60).assign(score=np.random.default_rng(0).random(60))
    overrides = ["train.epochs=10", "train.evals_per_epoch=2", "train.keep=best", "train.patience=3", "train.lr=1e-2"]
    run = trained(*overrides, "train.ema=0.5", train=rows, targets=["score"])
    record, curve = run.metrics, pd.read_json(run.path / "fold-0/curves.json", typ="series")["validation"]
    best = min(curve, key=lambda point: point["score"])
    assert record["selected_on_validation"]
    assert record["folds"]["0"] == pytest.approx(best["score"])
    assert record["models"]["fold-0"]["kept_step"] == best["step"] == curve[-4]["step"]
    assert record["models"]["fold-0"]["stopped_early"]
    assert not trained("train.evals_per_epoch=2").metrics["selected_on_validation"]


def test_a_loss_that_is_not_finite_stops_the_run_and_names_the_step(settings):
    config = settings("train.lr=1e30", "checkpoint.every_steps=2")
    with pytest.raises(UserError, match="fold-0, step 2: the loss"):
        train(config)
    assert not list(finetune.load(config.out).path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("overrides", "family", "message"),
    [
        (["model.freeze_layers=4"], "bert", "has 3 layers"),
        (["model.freeze_layers=2", "model.reinit_layers=2"], "bert", "frozen layers"),
        (["model.reinit_layers=1", "pooling.layers=[1]"], "bert", "does nothing"),
        (["model.freeze_layers=1"], "albert", "not separate"),
        (["adapter=lora", "adapter.modules=[query,valeu]"], "bert", 'Did you mean "value"'),
        (["adapter=lora", "model.freeze_layers=1", "pooling.layers=[1]"], "bert", "adapter does nothing"),
        (["model.gradient_checkpointing=true"], "albert", "no gradient checkpointing"),
        (["pooling=cls"], "llama", "pooling=last"),
        (["loss.weights=[1,2,3]"], "bert", "3 values for 2 targets"),
        (["model.backbone=./no/such/folder"], "bert", "model.backbone"),
    ],
)
def test_mistakes_are_refused_before_weights_are_read(settings, monkeypatch, tmp_path, overrides, family, message):
    monkeypatch.setattr(BackboneSource, "read_model", None)
    with pytest.raises(UserError, match=message):
        train(settings(*overrides, family=family))
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(trained, backbone):
    with pytest.raises(UserError, match="has 20 embeddings"):
        trained(f"model.backbone={backbone(vocab_size=20)}")


@pytest.mark.parametrize(
    ("family", "changes"),
    [("convbert", {"embedding_size": 32}), ("big_bird", {"block_size": 2, "num_random_blocks": 1}), ("gpt2", {})],
)
def test_a_padded_backbones_prediction_does_not_depend_on_its_neighbours(trained, monkeypatch, family, changes):
    monkeypatch.setitem(tiny.FAMILIES, family, (family, changes))
    test = tiny.table(4, seed=1)
    run = trained("cv.folds=0", "train.head_lr=1e-2", family=family, train=tiny.table(8), test=test)
    loaded = finetune.load(run.path)
    alone = [loaded.predict([text])["score"][0] for text in test["text"]]
    np.testing.assert_allclose(alone, run.submission["score"], atol=1e-5)


def test_rescoring_equals_training_with_that_inference_length(trained, tmp_path):
    options = {"train": tiny.table(longest=120), "test": tiny.table(5, seed=1, longest=120), "train.max_length": 20}
    run, longer = trained(**options), trained("infer.max_length=100", **options)
    again = finetune.rescore(run, max_length=100, out=tmp_path / "again")
    np.testing.assert_allclose(tiny.predictions(again), tiny.predictions(longer), atol=1e-5)
    assert not np.allclose(tiny.predictions(again), tiny.predictions(run), atol=1e-4)
    pd.testing.assert_frame_equal(again.predict(options["test"]), longer.submission, rtol=1e-5)


def test_a_dry_run_reports_and_writes_nothing(settings, tmp_path, capsys):
    rows = tiny.table()
    rows.loc[1, ["text", "size"]] = rows.loc[0, "text"], np.nan
    assert train(settings("dry_run=true", "train.max_length=20", train=rows, test=rows[5:8])) is None
    said = capsys.readouterr().out
    for part in ("1 rows repeat", "training texts: 3", "size 1", 'cuts "text"', "largest batch", "Time:", "Disk:"):
        assert part in said
    assert " MB, plus " in said  # Not "0.00 GB".
    assert not list(tmp_path.iterdir())


def test_a_dry_run_times_prediction_on_full_passes(settings, monkeypatch):
    tokens, predict = [], engine.Engine.predict

    def counted(self, batcher, rows):
        tokens.append(batcher.costs[rows].sum() / self.compute.inference_budget(self.source.width))
        return predict(self, batcher, rows)

    monkeypatch.setattr(engine.Engine, "predict", counted)
    train(settings("dry_run=true", train=tiny.table(3000, longest=8)))
    assert 3 < tokens[-1] <= 4
