import shutil

import numpy as np
import pytest

import finetune
from finetune.errors import UserError
from finetune.inference.predictor import PredictOptions, predictor_for
from finetune.probes.embedder import Embedder
from tests import tiny
from tests.probes.probes import mentions, run_probe


def test_an_export_predicts_with_the_run_and_its_backbones_gone(tmp_path, backbone):
    folders = [shutil.copytree(backbone(name), tmp_path / "made" / name) for name in ("bert", "deberta-v3")]
    new = tiny.table(6, seed=1)
    changes = {"data.test": new, "data.features": "size", "head.kind": "svr", "head.scaling": "unit"}
    run = run_probe(tmp_path / "made", folders, tiny.table(), changes)
    expected = run.submission["score"]
    finetune.export(run=run.path, out=tmp_path / "bundle")
    shutil.rmtree(tmp_path / "made")
    np.testing.assert_allclose(finetune.load(tmp_path / "bundle").predict(new)["score"], expected, atol=1e-4)


def test_the_pronoun_recipe_takes_the_columns_of_gap(tmp_path, backbone):
    names = {"id": "ID", "text": "Text", "at": "Pronoun-offset", "a_word": "A", "a_at": "A-offset", "a": "A-coref"}
    names |= {"b_word": "B", "b_at": "B-offset", "b": "B-coref"}
    rows = mentions(30).assign(Pronoun="the").astype({"a": bool, "b": bool}).rename(columns=names)
    rows.to_csv(tmp_path / "gap.tsv", sep="\t", index=False)
    folder = backbone(num_hidden_layers=12)
    run = finetune.probe(
        tmp_path / "gap.tsv",
        test=tmp_path / "gap.tsv",
        out=tmp_path / "run",
        overrides=["recipe=pronoun", f"model.backbone={folder}", f"embed.cache={tmp_path}/cache", "cv.folds=2"],
    )
    found = run.predict(rows.drop(columns=["A-coref", "B-coref"]))
    np.testing.assert_allclose(found[["A-coref", "B-coref"]], run.submission[["A-coref", "B-coref"]], atol=1e-5)
    with pytest.raises(UserError, match="B-offset"):
        run.predict(rows.drop(columns="B-offset"))


@pytest.mark.parametrize("recipe", ["svr", "sentiment"])
def test_the_other_recipes_learn(tmp_path, backbone, recipe):
    rows = tiny.table(100).assign(good=lambda frame: frame["score"] > 3)
    overrides = [f"recipe={recipe}", f"model.backbone={backbone()}", f"embed.cache={tmp_path}/cache", "metric=accuracy"]
    run = finetune.probe(rows, "text", "good", out=tmp_path / "run", overrides=overrides)
    assert run.metrics["cv"] > 0.75
    good, bad = run.predict([" ".join(tiny.GOOD), " ".join(tiny.BAD)])["good"]
    assert good > bad


def test_a_teacher_embeds_its_pool_once_for_all_folds(tmp_path, backbone, monkeypatch):
    predictor = predictor_for(run_probe(tmp_path, backbone(), tiny.table()), PredictOptions(resident=False))
    pool, other = tiny.table(8, seed=1), tiny.table(8, seed=2)
    expected, calls = [predictor.predict(rows) for rows in (pool, other)], []
    monkeypatch.setattr(Embedder, "embed", lambda *given, real=Embedder.embed: calls.append(1) or real(*given))
    for rows, mean in zip((pool, other), expected, strict=True):
        np.testing.assert_allclose(np.mean([predictor.predict(rows, f"fold-{k}") for k in range(3)], axis=0), mean)
    assert len(calls) == 2


def test_a_damaged_head_is_named(tmp_path, backbone):
    run = run_probe(tmp_path, backbone(), tiny.table())
    (run.path / "fold-1/head.safetensors").write_bytes(b"broken")
    with pytest.raises(UserError, match=r"Cannot read .*fold-1"):
        predictor_for(run, PredictOptions()).predict(tiny.table(2))
