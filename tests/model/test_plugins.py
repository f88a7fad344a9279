import numpy as np
import pytest
import torch

from finetune.config.data import Data
from finetune.config.training import Loss, Pooling
from finetune.data.batch import Batcher
from finetune.data.encode import encode
from finetune.errors import UserError
from finetune.model.head import Head
from finetune.model.objective import Objective
from finetune.runs.identity import own_file
from finetune.tasks import Task
from tests import tiny

SOURCE = """
from pathlib import Path

import torch

Path(__file__).with_name("ran").touch()


class MeanAndMax(torch.nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.project = torch.nn.Linear(width, size)

    def forward(self, hidden, batch):
        return torch.cat([batch.texts.mean(hidden), batch.texts.max(self.project(hidden))], 1)


class Unpooled(torch.nn.Module):
    def forward(self, hidden, batch):
        return hidden


class Quartic(torch.nn.Module):
    def forward(self, outputs, labels):
        return (outputs - labels) ** 4
"""
BATCH = Batcher(encode(tiny.table(3), Data(text=["text"]), tiny.tokenizer(), 8)).batch(np.arange(3), "cpu")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_own_heads.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def make_head(target, trust_code=True, **options):
    return Head(Pooling(target, options=options), width=4, depth=2, outputs=1, features=0, trust_code=trust_code)


def loss_of(target):
    objective = Objective(Loss(target), Task(["a"]), 4)
    objective.prepare(np.full((3, 1), 2.0), None, BATCH.rows, None, 0, "cpu")
    return objective(torch.zeros(3, 1), torch.zeros(3, 4), BATCH, objective.totals(BATCH.rows))


@pytest.mark.parametrize("prefix", ["my_own_heads.py:", "my_own_heads."])
def test_a_users_pooling_and_loss_are_named_by_file_or_by_module(folder, monkeypatch, prefix):
    if prefix.endswith("."):
        monkeypatch.syspath_prepend(folder)
    outputs, pooled = make_head(f"{prefix}MeanAndMax", size=5)([torch.randn(len(BATCH.ids), 4)], BATCH)
    assert (outputs.shape, pooled.shape) == ((3, 1), (3, 9))
    assert loss_of(f"{prefix}Quartic") == 16


def test_an_edited_file_is_read_again(folder):
    assert loss_of("my_own_heads.py:Quartic") == 16
    before = own_file("loss._target_", "my_own_heads.py:Quartic")
    (folder / "my_own_heads.py").write_text(SOURCE.replace("** 4", "** 2"))
    assert loss_of("my_own_heads.py:Quartic") == 4
    assert own_file("loss._target_", before.target).fingerprint != before.fingerprint


@pytest.mark.parametrize(
    "target",
    [
        "my_own_heads.py:MeanAndMax",
        "my_own_heads.MeanAndMax",
        "finetune.model.pooling.nn.Identity",
        "finetune.model.pooling.Segments",
    ],
)
def test_without_trust_only_our_own_poolings_load(folder, monkeypatch, target):
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(UserError, match="trust_code=true"):
        make_head(target, trust_code=False)
    assert not (folder / "ran").exists()
    assert make_head("finetune.model.pooling.MaxPooling", trust_code=False).pooled_width == 4


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("missing.py:MeanAndMax", "there is no file"),
        ("my_own_heads.py:MeanMax", 'Did you mean "MeanAndMax"'),
        ("my_own_heads.py:Path", "not a torch.nn.Module"),
        ("my_own_heads.py:MeanAndMax", "Set pooling.size"),
        ("my_own_heads.py:Unpooled", r"gave \[5, 4\] for 2 texts"),
        ("no_such_module.Head", "cannot import"),
        ("some/folder/heads.py", "file.py:Class"),
    ],
)
def test_mistakes_are_explained(folder, target, message):
    with pytest.raises(UserError, match=message):
        make_head(target)


def test_a_loss_that_averages_by_itself_is_refused():
    with pytest.raises(UserError, match="one value for each text and target"):
        loss_of("torch.nn.MSELoss")
