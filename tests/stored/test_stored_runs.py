"""Runs that an earlier version wrote still open, report, resume and predict as they did then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import finetune
from finetune.cli import main
from tests import tiny
from tests.stored.make import FINISHED, STORED, UNFINISHED, before_backward

NAMES = list(FINISHED)
FORMATS = sorted(folder.name for folder in STORED.glob("format-*[0-9]"))


@pytest.fixture(autouse=True, params=FORMATS)
def stored(request, tmp_path, monkeypatch):
    """The stored format's folder. The test starts in a copy of it."""
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "finished"))
    return STORED / request.param


@pytest.fixture
def unfinished(stored):
    return Path(f"{stored}-unfinished")


@pytest.fixture
def repeat(unfinished):
    """`repeat(name)` gives the command that made a stored run once more, in the working folder."""
    commands = json.loads((unfinished / "commands.json").read_text())

    def run(name):
        assert main(commands[name].split()) == 0

    return run


def contents(folder="."):
    files = (each for each in Path(folder).rglob("*") if each.is_file() and ".locks" not in each.parts)
    return {file.relative_to(folder): file.read_bytes() for file in files}


def run_folders():
    return {file.parent for file in Path().rglob("run.json")}


def losses_and_scores(file):
    curves = json.loads(file.read_text())
    return [each["loss"] for each in curves["train"]] + [each["score"] for each in curves["validation"]]


def test_the_format_that_is_written_now_is_stored():
    made = finetune.blend(["train", "probe"], method="mean", out="new")
    assert f"format-{json.loads((made.path / 'run.json').read_text())['format']}" in FORMATS


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_and_predicts_its_stored_submission(name):
    run = finetune.load(name)
    errors = [run.oof[target] - run.oof[f"pred_{target}"] for target in ("score", "size")]
    assert np.sqrt(np.square(errors).mean(1)).mean() == pytest.approx(run.metrics["cv"])
    submission = pd.read_csv(run.path / "submission.csv")
    assert submission["size"].std() > 1e-3 * submission["size"].mean()  # So a constant would not pass.
    pd.testing.assert_frame_equal(run.predict("test.csv"), submission, rtol=1e-4)


def test_they_report_and_blend(capsys):
    page = finetune.report(NAMES).read_text()
    assert "Left out" not in capsys.readouterr().out
    assert all(f">{name}<" in page for name in NAMES)
    again = finetune.blend(["train", "adapter", "probe"], method="mean", out="again")
    pd.testing.assert_frame_equal(again.oof, finetune.load("blend").oof)


@pytest.mark.parametrize("name", NAMES)
def test_a_finished_runs_command_does_nothing(name, repeat):
    before = contents()
    with before_backward(lambda: pytest.fail("A model was trained.")):
        repeat(name)
    after = contents()
    config = Path(name, "config.yaml")  # It follows its backbone, which has moved with the copy.
    after[config] = after[config].replace(f"{Path.cwd()}/".encode(), b"")
    assert [file for file in before | after if before.get(file) != after.get(file)] == []


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_runs_command_resumes_it(name, unfinished, repeat, tmp_path, monkeypatch, capsys):
    undisturbed = unfinished / "undisturbed" / name
    expected = {file: content for file, content in contents(undisturbed).items() if file.name == "oof.csv"}
    folders = {file.parent for file in expected}
    (checkpoint,) = (file for folder in folders for file in (unfinished / folder).glob("checkpoints/*.safetensors"))
    with safe_open(checkpoint, "np") as file:
        step = json.loads(file.metadata()["position"])["step"]
    checkpoint = checkpoint.relative_to(unfinished)

    def enter_a_copy(label):
        monkeypatch.chdir(shutil.copytree(unfinished, tmp_path / label, ignore=shutil.ignore_patterns("undisturbed")))

    def has_the_expected_bytes():
        return all(file.read_bytes() == content for file, content in expected.items())

    enter_a_copy("resumed")
    runs_before = run_folders()
    models = {file.parent: contents(file.parent) for file in Path().rglob("summary.json")}
    repeat(name)
    assert f"fold-1: resuming after step {step}\n" in capsys.readouterr().out
    assert not checkpoint.exists()
    assert run_folders() == runs_before | folders
    assert {model: contents(model) for model in models} == models
    for file in expected:
        pd.testing.assert_frame_equal(pd.read_csv(file), pd.read_csv(undisturbed / file), rtol=1e-4)
    # Where the best weights came before the stop, only the curves show how training went on.
    curves = checkpoint.parents[1] / "fold-1" / "curves.json"
    assert losses_and_scores(curves) == pytest.approx(losses_and_scores(undisturbed / curves), rel=1e-4)

    # Another CPU may round otherwise. That is no excuse where training the fold afresh gives the stored bytes.
    if not has_the_expected_bytes():
        enter_a_copy("afresh")
        checkpoint.unlink()
        repeat(name)
        assert not has_the_expected_bytes(), "Resuming gave other last digits than an undisturbed run does here."


def test_the_export_predicts_the_blends_submission_by_itself(stored, unfinished, tmp_path, monkeypatch):
    shutil.copytree(unfinished / "export", tmp_path / "alone" / "bundle")
    monkeypatch.chdir(tmp_path / "alone")
    finetune.predict("bundle", stored / "test.csv", output="scores.csv")
    pd.testing.assert_frame_equal(pd.read_csv("scores.csv"), pd.read_csv(stored / "blend/submission.csv"), rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_works_out_intervals_and_novelty_from_its_own_rows(name):
    run, before = finetune.load(name), contents(name)
    rows = pd.concat([pd.read_csv("train.csv")[:1], tiny.table(6, seed=7)])
    found = run.predict(rows, interval=0.8, novelty=True)
    errors = np.sort(abs(run.oof["pred_score"] - run.oof["score"]))
    np.testing.assert_allclose(found["score_high"] - found["score"], errors[int(np.ceil(0.8 * (len(errors) + 1))) - 1])
    assert found["novelty"].min() < 0.9 < run.predict(rows.assign(text="zzz " * 99), novelty=True)["novelty"].min()
    assert finetune.evaluate(name, rows).trained_on == ["0-000"] and contents(name) == before


def test_a_stored_export_says_what_it_lacks(unfinished, capsys):
    export, rows = finetune.load(unfinished / "export"), tiny.table(6, seed=7)
    assert finetune.evaluate(export, rows).rows == 6 and "is scored too" in capsys.readouterr().out
    with pytest.raises(finetune.UserError, match="export it again"):
        export.predict(rows, novelty=True)
