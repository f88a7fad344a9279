"""Runs that an earlier version wrote still open, report and predict what they did then."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import finetune
from finetune.runs.places import FORMAT
from finetune.runs.tables import score_oof

NAMES = ["train", "adapter", "probe", "rescore", "blend", "stack"]


@pytest.fixture(autouse=True, params=range(1, FORMAT + 1))
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "stored"))


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_and_predicts_its_stored_submission(name):
    run = finetune.load(name)
    assert score_oof(run.oof, run.data.targets, run.metric)["cv"] == pytest.approx(run.metrics["cv"])
    stored = pd.read_csv(run.path / "submission.csv")
    assert stored["size"].std() > 1e-3 * stored["size"].mean()  # So a constant would not pass.
    pd.testing.assert_frame_equal(run.predict("test.csv"), stored, rtol=1e-4)


def test_they_report_and_blend(capsys):
    page = finetune.report(NAMES).read_text()
    assert "Left out" not in capsys.readouterr().out
    assert all(f">{name}<" in page for name in NAMES)
    again = finetune.blend(["train", "adapter", "probe"], method="mean", out="again")
    pd.testing.assert_frame_equal(again.oof, finetune.load("blend").oof)
