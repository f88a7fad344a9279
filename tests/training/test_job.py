"""Settings that can be judged only once the backbone is known."""

import pytest

from finetune.config import rules
from finetune.errors import UserError
from finetune.training import job
from finetune.training.job import Job
from finetune.training.teachers import read_tables
from finetune.training.train import train

NO_RATE = {"train.lr": None}


@pytest.mark.parametrize(
    ("overrides", "family", "message"),
    [
        ("model.freeze_layers=3 train.lr=1e-4", "bert", "train.lr does nothing"),
        ("model.freeze_layers=1 pooling.layers=[1] train.lr=1e-4", "bert", "train.lr does nothing"),
        ("model.freeze_layers=3 train.layer_decay=0.5", "bert", "train.layer_decay does nothing"),
        ("model.freeze_layers=2 train.layer_decay=0.5", "bert", "only the top layer"),
        ("model.freeze_layers=3 model.gradient_checkpointing=true", "bert", "no layer trains"),
        ("model.attention_dropout=0.1", "t5", "attention_dropout cannot act"),
        ("model.attention_dropout=0 model.dropout=0.1", "t5", "attention_dropout cannot act"),
        ("model.attention_dropout=0 model.dropout=0.1", "llama", "only in its attention"),
        ("model.dropout=0.1", "mamba", "has no dropout"),
        ("adapter=qlora", "mamba", "adapter=lora"),
    ],
)
def test_a_value_that_cannot_act_on_this_backbone_is_refused(settings, overrides, family, message):
    with pytest.raises(UserError, match=message):
        Job(read_tables(settings(*overrides.split(), family=family, **NO_RATE)))


def test_a_presets_rates_may_lie_idle(settings):
    config = settings("model=bert-base", "model.freeze_layers=3", **NO_RATE)
    assert Job(read_tables(config)).config.train.layer_decay < 1


def test_a_sweeps_rate_may_lie_idle_in_one_trial(settings):
    config = settings("model.freeze_layers=3")
    rules.check_rules(config, {"train.lr"}, sweeping=True)
    assert Job(read_tables(config)).config.train.lr == 1e-3


def test_a_run_that_was_begun_with_an_idle_rate_can_be_finished(settings, monkeypatch, tmp_path):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(job, "idle_on_backbone", lambda *arguments: ())
        assert not train(settings("model.freeze_layers=3", "cv.only=[0]", out=tmp_path / "run")).complete
    assert train(settings("model.freeze_layers=3", out=tmp_path / "run")).complete
