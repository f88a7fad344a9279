import inspect
import pkgutil
import pydoc

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune import api
from tests import tiny


def test_keywords_are_settings():
    frame = tiny.table(4)
    keywords = {"cv": {"folds": 3}, "adapter": "lora", "features": ["size"], "seed": 2, "train.lr": 0.5}
    config = api.compose("train", ["seed=1", "cv.seed=4"], train=frame, text="text", targets="score", **keywords)
    assert config.data.train is frame
    assert (config.cv.folds, config.cv.seed, config.adapter.kind) == (3, 4, "lora")
    assert (config.data.features, config.seed, config.train.lr) == (["size"], 2, 0.5)
    with pytest.raises(finetune.UserError, match=r"train\.batch_size"):
        finetune.train(frame, "text", "score", batch_size=2)


def test_every_command_from_python(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, new = tiny.table(24), tiny.table(5, seed=1)[["id", "text"]]
    shared = {"text": "text", "targets": ["score"], "test": new, "id": "id", "model": {"backbone": backbone()}}
    trained = finetune.train(train=frame, out=tmp_path / "a", overrides=["cv.folds=3", "train.epochs=1"], **shared)
    probed = finetune.probe(frame, out="b", cv={"folds": 3}, **shared)
    runs = [trained, probed, finetune.rescore(trained, max_length=16, out="c")]
    runs += [finetune.blend(runs, out="d"), finetune.stack(["a", "b"], out="e")]
    for run in runs:
        np.testing.assert_allclose(run.predict(new)["score"], run.submission["score"], atol=1e-4)

    finetune.predict("a", new, output="scores.csv")
    finetune.export(trained, out="bundle")
    finetune.report(runs, output="report.html")
    expected = finetune.load("bundle").predict(list(new["text"]))["score"]
    np.testing.assert_allclose(pd.read_csv("scores.csv")["score"], expected, atol=1e-5)
    assert {each.name for each in tmp_path.iterdir()} == {
        *"abcde",
        "scores.csv",
        ".finetune-outputs",
        "bundle",
        "report.html",
    }


@pytest.mark.parametrize("name", [name for name in finetune.__all__ if name != "UserError"])
def test_help_shows_each_functions_signature(name):
    for module in pkgutil.iter_modules(finetune.__path__):  # Importing a module binds its name in the package.
        assert module.name != name
    function = getattr(finetune, name)
    first = next(iter(inspect.signature(function).parameters))
    assert first in ("train", "run", "runs", "path")
    assert f"{name}({first}:" in "".join(pydoc.render_doc(function, renderer=pydoc.plaintext).split())
