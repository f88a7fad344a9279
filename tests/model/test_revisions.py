"""A run stays on the commit of a Hub model that it was begun on. The Hub is a cache in a folder, read offline."""

import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import finetune
from finetune.training.train import train
from tests import tiny
from tests.probes.probes import run_probe

NAME, FIRST, SECOND = "some/model", "a" * 40, "b" * 40
NEW = tiny.table(5, seed=1)


@pytest.fixture
def update(backbone, tmp_path, monkeypatch):
    """Publishes the model. Calling the result publishes other weights under the same name."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = tmp_path / "hub/models--some--model"
    (model / "refs").mkdir(parents=True)

    def publish(commit, scale):
        file = shutil.copytree(backbone(), model / "snapshots" / commit) / "model.safetensors"
        save_file({name: scale * each for name, each in load_file(file).items()}, file, {"format": "pt"})
        (model / "refs/main").write_text(commit)

    publish(FIRST, 1)
    return lambda: publish(SECOND, -2)


@pytest.mark.parametrize("name", [NAME, f"{NAME}@{FIRST}"])
def test_finished_runs_predict_as_before(update, trained, tmp_path, name):
    runs = [run_probe(tmp_path, name, tiny.table()), trained(f"model.backbone={name}", "adapter=lora", "cv.folds=0")]
    before = [finetune.load(run.path).predict(NEW) for run in runs]
    update()
    for run, expected in zip(runs, before, strict=True):
        pd.testing.assert_frame_equal(finetune.load(run.path).predict(NEW), expected)


def test_a_new_probe_takes_the_new_weights_once_they_are_fetched(update, tmp_path):
    first = run_probe(tmp_path, NAME, tiny.table())
    update()
    second = run_probe(tmp_path, NAME, tiny.table(), {"out": tmp_path / "second"})
    assert second.manifest["revisions"] == {NAME: SECOND}
    assert not np.allclose(first.oof["pred_score"], second.oof["pred_score"])


def test_an_unfinished_run_and_one_that_starts_from_it_keep_its_commit(update, settings, tmp_path):
    def run(out, *more):
        return train(settings(f"model.backbone={NAME}", "adapter=lora", *more, out=tmp_path / out))

    calm = run("calm")
    run("stopped", "cv.only=[0]")
    update()
    pd.testing.assert_frame_equal(run("stopped").oof, calm.oof)
    assert run("later", f"model.init_from={calm.path}").manifest["revisions"] == {NAME: FIRST}
