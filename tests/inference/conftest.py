import pytest

import finetune
from tests import tiny


@pytest.fixture(scope="session")
def folds(backbone, tmp_path_factory):
    """`folds(count, adapter)` is the folder of a fine-tuned run that predicts "score" from "text"."""
    made = {}

    def folder(count=2, adapter="none"):
        if (count, adapter) not in made:
            quick = [f"cv.folds={count}", f"adapter={adapter}", "train.epochs=1", "train.lr=1e-2"]
            tables = {"id": "id", "test": tiny.table(11, seed=1)[["id", "text"]], "model": {"backbone": backbone()}}
            out = tmp_path_factory.mktemp("folds") / "run"
            made[count, adapter] = finetune.train(tiny.table(), "text", "score", out=out, overrides=quick, **tables)
        return made[count, adapter].path

    return folder


@pytest.fixture
def loads(monkeypatch):
    """The name of each backbone whose weights a fine-tuned model reads."""
    from finetune.model import regressor

    names, load = [], regressor.load_backbone
    monkeypatch.setattr(regressor, "load_backbone", lambda *given: names.append(given[0].name) or load(*given))
    return names
