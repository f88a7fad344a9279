import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file, save_file

import finetune
from finetune.errors import UserError
from finetune.inference import scoring as inputs
from finetune.runtime.device import Compute
from finetune.tables.copies import text_keys
from finetune.training import fine_tuned as network
from tests import tiny

TARGETS = ["score", "size"]
TRAIN, TEST = tiny.table(60), tiny.table(11, seed=1).drop(columns=TARGETS)
TOPICS = pd.DataFrame({"topic": [f"topic {index}" for index in range(4)], "task": ["a", "the idea", "story", "point"]})


@pytest.fixture(scope="module")
def runs(backbone, tmp_path_factory):
    """One run of each kind. The probe reads a second table, and has its targets in another order."""
    folder = tmp_path_factory.mktemp("runs")
    TOPICS.to_csv(folder / "topics.csv", index=False)
    shared = {"id": "id", "test": TEST, "model": {"backbone": backbone()}}
    quick = ["cv.folds=2", "train.epochs=1", "train.lr=1e-3"]
    train = finetune.train(TRAIN, "text", TARGETS, out=folder / "train", overrides=quick, **shared)
    shared |= {"join": folder / "topics.csv", "join_on": "topic", "cv": {"from_run": train.path}}
    probe = finetune.probe(TRAIN, ["text", "task"], TARGETS[::-1], out=folder / "probe", **shared)
    rescore = finetune.rescore(train, max_length=12, out=folder / "rescore")
    blend = finetune.blend([train, probe, rescore], method="mean", out=folder / "blend")
    stack = finetune.stack([train, probe], out=folder / "stack", overrides=["features.overlap=[text,task]"])
    trees = finetune.stack([blend], method="lightgbm", lightgbm={"leaf_rows": 3}, out=folder / "trees")
    nested = finetune.blend([blend, stack], method="mean", out=folder / "nested")
    return SimpleNamespace(
        train=train, probe=probe, rescore=rescore, blend=blend, stack=stack, trees=trees, nested=nested
    )


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TEST.to_csv("new.csv", index=False)


def predicted(run, source="new.csv", **settings):
    return pd.read_csv(finetune.predict(run, source, output="scores.csv", **settings), dtype={"id": str})


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found.reset_index(drop=True), expected.reset_index(drop=True), rtol=1e-5)


@pytest.mark.parametrize("kind", ["train", "probe", "rescore", "blend", "stack", "trees", "nested"])
def test_predict_reproduces_the_submission(runs, kind):
    run = getattr(runs, kind)
    assert_same(predicted(run), run.submission)
    assert_same(run.predict(TEST), run.submission)


@pytest.mark.parametrize("kind", ["blend", "stack", "nested"])
def test_an_ensembles_fold_model_repeats_its_oof_and_never_saw_those_rows(runs, kind):
    run = getattr(runs, kind)
    held = (run.rows["fold"] == 1).to_numpy()
    found = run._predictor.predict(run.rows[held].reset_index(drop=True), "fold-1")
    np.testing.assert_allclose(found, run.task.predictions(run.oof)[held], rtol=1e-4)
    keys = text_keys(run.rows, run.data)
    np.testing.assert_array_equal(np.isin(keys, run.fitted_keys("fold-1")), ~held)
    assert np.isin(keys, run.fitted_keys("full-0")).all()


def test_a_member_with_no_weight_is_never_opened(runs):
    oof = runs.train.oof.assign(pred_score=99.0, pred_size=1e9)
    Path("useless").mkdir()
    oof.to_csv("useless/oof.csv", index=False)
    finetune.blend(["useless", runs.train], method="climb", out="blend")
    Path("useless/oof.csv").unlink()
    assert_same(predicted("blend"), runs.train.submission)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_chunks_are_written_as_they_come_and_change_nothing(runs, monkeypatch, suffix):
    TEST.to_json("new.jsonl", orient="records", lines=True)
    TEST.to_parquet("new.parquet")
    sizes, prepare = [], network.FineTunedPredictor.prepare
    monkeypatch.setattr(inputs, "CHUNK_ROWS", 4)
    monkeypatch.setattr(
        network.FineTunedPredictor, "prepare", lambda *given: sizes.append(len(given[1])) or prepare(*given)
    )
    output = finetune.predict(runs.train, f"new.{suffix}", output=f"out/scores.{suffix}")
    read = {"csv": pd.read_csv, "parquet": pd.read_parquet}.get(suffix)
    found = read(output) if read else pd.DataFrame(map(json.loads, output.read_text().splitlines()))
    assert_same(found, runs.train.submission)
    assert sizes == [4, 4, 3]


def test_a_fault_late_in_the_input_keeps_the_old_output(runs, monkeypatch, tmp_path):
    monkeypatch.setattr(inputs, "CHUNK_ROWS", 4)
    old = finetune.predict(runs.train, TEST[:2], output="scores.csv").read_text()
    TEST.assign(id=[*TEST["id"][:-1], ""]).to_csv("new.csv", index=False)
    with pytest.raises(UserError, match="row 12"):
        predicted(runs.train)
    assert Path("scores.csv").read_text() == old
    assert sorted(path.name for path in tmp_path.iterdir()) == [".finetune-outputs", "new.csv", "scores.csv"]


def test_no_input_and_no_run_is_overwritten(runs):
    Path("link.csv").symlink_to("new.csv")
    runs.train.submission.to_csv("sample.csv", index=False)
    for output in ("./new.csv", "link.csv", "sample.csv", runs.probe.data.join):
        with pytest.raises(UserError, match="would overwrite"):
            finetune.predict(runs.probe, "new.csv", output=output, sample="sample.csv")
    with pytest.raises(UserError, match="part of a run"):
        finetune.predict(runs.train, "new.csv", output=runs.train.path / "submission.csv")
    with pytest.raises(UserError, match=r"must end in \.csv"):
        finetune.predict(runs.train, "new.csv", output="scores.xlsx")


def test_a_table_that_the_run_does_not_name_is_not_overwritten_either(runs):
    TRAIN.to_csv("train.csv", index=False)
    TRAIN.to_parquet("train.parquet")
    TRAIN.assign(text="café").to_csv("windows.csv", index=False, encoding="cp1252")
    Path("theirs").mkdir()
    runs.train.oof.to_csv("theirs/oof.csv", index=False)
    for output in ("train.csv", "train.parquet", "windows.csv", "theirs/oof.csv"):
        with pytest.raises(UserError, match=r"would overwrite|part of a run"):
            finetune.predict(runs.blend, "new.csv", output=output)
    for output in ("scores.csv", "scores.jsonl", "scores.parquet"):
        Path(output).touch()
        assert finetune.predict(runs.probe, "new.csv", output=output).stat().st_size
        finetune.predict(runs.probe, "new.csv", output=output)


def test_labels_with_the_columns_of_predictions_are_not_overwritten(runs):
    TRAIN[["id", *TARGETS]].to_csv("labels.csv", index=False)
    predicted(runs.train).assign(score=3.0).to_csv("scores.csv", index=False)
    for output in map(Path, ("labels.csv", "scores.csv")):
        before = output.read_bytes()
        with pytest.raises(UserError, match=r"did not write there, or .* edited"):
            finetune.predict(runs.train, "new.csv", output=output)
        assert output.read_bytes() == before


def test_an_id_with_a_carriage_return_stays_one_row(runs):
    ids = ["a\rb", "c\r", *TEST["id"][2:]]
    assert_same(predicted(runs.train, TEST.assign(id=ids)), runs.train.submission.assign(id=ids))


def test_any_column_of_texts_is_scored(runs):
    from datasets import Dataset

    dataset, texts = Dataset.from_pandas(TEST), TEST["text"]
    for column in (dataset["text"], dataset.data["text"], iter(texts), texts.array, pd.Index(texts)):
        assert_same(runs.train.predict(column)[TARGETS], runs.train.submission[TARGETS])


def test_an_edited_second_table_is_refused_unless_it_is_named(backbone):
    TOPICS.to_csv("topics.csv", index=False)
    shared = {"id": "id", "model": {"backbone": backbone()}, "join": "topics.csv", "join_on": "topic"}
    probe = finetune.probe(TRAIN, ["text", "task"], "score", out="probe", **shared)
    loaded, edited = [probe, finetune.blend(probe, out="blend")], TOPICS.assign(task="weak")
    before = [run.predict(TEST) for run in loaded]
    edited.to_csv("topics.csv", index=False)
    for run, old in zip(loaded, before, strict=True):
        for predict in (run.predict, partial(predicted, run)):
            with pytest.raises(UserError, match=r"topics\.csv, the second table .* has changed"):
                predict("new.csv")
            assert_same(found := predict("new.csv", join="topics.csv"), run.predict(TEST, join=edited))
            assert not np.allclose(found["score"], old["score"])


@pytest.mark.parametrize("kind", ["train", "probe"])
def test_an_overflow_in_fp16_falls_back_to_fp32(backbone, monkeypatch, capsys, kind):
    weights = Path(shutil.copytree(backbone(), "loud")) / "model.safetensors"
    loud = {name: each * 1e6 if "0.intermediate" in name else each for name, each in load_file(weights).items()}
    save_file(loud, weights, {"format": "pt"})
    quick = ["cv.folds=2", *["train.epochs=1"] * (kind == "train")]
    run = getattr(finetune, kind)(TRAIN, "text", "score", test=TEST, model={"backbone": "loud"}, overrides=quick)

    def as_on_a_t4(precision, fast):
        return [Compute("fp16" if precision == "auto" else precision, fast, torch.device("cpu"))]

    for module in ("training.fine_tuned", "probes.embedder"):
        monkeypatch.setattr(f"finetune.{module}.computes_for", as_on_a_t4)
    for _ in range(2):
        np.testing.assert_allclose(run.predict(TEST)["score"], run.submission["score"], rtol=1e-5)
    assert capsys.readouterr().out.count("overflows in fp16") == 1


def test_a_sample_may_share_no_name_with_a_run_of_one_target(backbone):
    probe = finetune.probe(TRAIN, "text", "score", id="id", test=TEST, model={"backbone": backbone()}, out="probe")
    pd.DataFrame({"key": TEST["id"], "prediction": 0}).to_csv("sample.csv", index=False)
    filled = pd.read_csv(finetune.predict(probe, "new.csv", output="scores.csv", sample="sample.csv"))
    np.testing.assert_allclose(filled["prediction"], probe.submission["score"], rtol=1e-5)


def test_what_is_neither_texts_nor_a_table_is_refused(runs):
    for source, message in ((TEST[["text"]].to_numpy(), "one dimension"), ("word " * 99 + "end.Next", "in a list")):
        with pytest.raises(UserError, match=message):
            runs.train.predict(source)


def test_a_sample_gives_the_columns_and_the_row_order(runs, monkeypatch, capsys):
    monkeypatch.setattr(inputs, "CHUNK_ROWS", 4)
    expected = runs.train.submission.take([9, 2, 0, 10]).rename(columns={"id": "key", "size": "Size"})
    expected = expected[["Size", "key", "score"]]
    expected.assign(Size=0, score=0).to_csv("sample.csv", index=False)
    assert_same(predicted(runs.train, sample="sample.csv"), expected)
    assert "Leaving out 7 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sample", "source", "message"),
    [
        ("id,score\n1-000,0\nother,0\n", TEST, r'lacks 1 of the ids in sample\.csv, such as "other"'),
        ("id,scoer\n1-000,0\n", TEST, 'Did you mean "score"'),
        ("score,size\n0,0\n", TEST, "no id column"),
        ("id,score\n1-000,0\n", pd.concat([TEST, TEST]), '"1-000" twice'),
        ("id,score\n1-000,0\n", TEST.drop(columns="id"), 'no column "id"'),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(runs, sample, source, message):
    Path("sample.csv").write_text(sample)
    with pytest.raises(UserError, match=message):
        predicted(runs.train, source, sample="sample.csv")


def test_the_input_is_described_afresh(runs, capsys):
    expected = runs.train.submission
    TEST.assign(topic="é").to_csv("old.csv", index=False, header=False, encoding="cp1252")
    assert_same(predicted(runs.train, "old.csv", encoding="cp1252", columns=list(TEST)), expected)
    renamed = TEST.rename(columns={"id": "key"})
    assert_same(predicted(runs.train, renamed, id="key"), expected.rename(columns={"id": "key"}))
    assert_same(predicted(runs.train, renamed), expected.assign(id=[str(row) for row in range(11)]))
    assert "numbered from 0" in capsys.readouterr().out


def test_another_second_table(runs):
    new, topics = (each.assign(topic="new " + each["topic"]) for each in (TEST, TOPICS))
    assert_same(predicted(runs.blend, new, join=topics), runs.blend.submission)
    assert_same(runs.blend.predict(TEST.merge(TOPICS).drop(columns="topic")), runs.blend.submission)
    with pytest.raises(UserError, match="new topic 0"):
        predicted(runs.blend, new)
    with pytest.raises(UserError, match="join does nothing"):
        predicted(runs.train, join=topics)


def test_a_loaded_run_takes_strings_and_keeps_a_frames_index(runs):
    run, expected = finetune.load(runs.train.path), runs.train.submission[TARGETS]
    assert_same(run.predict(TEST["text"].tolist())[TARGETS], expected)
    assert_same(run.predict("new.csv")[TARGETS], expected)
    for shuffled in (TEST[::-1], TEST["text"][::-1]):
        assert_same(run.predict(shuffled).sort_index()[TARGETS], expected)
    assert run.predict([]).shape == (0, 3)
    with pytest.raises(UserError, match="put it in a list"):
        run.predict("A clear essay. " * 50)
    with pytest.raises(UserError, match="several columns"):
        runs.probe.predict(["a text"])


def test_two_processes_share_the_rows_and_one_writes(runs, request, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1"]
    command = ["-m", "finetune", "predict", f"run={runs.train.path}", "input=new.csv", "output=scores.csv"]
    settings = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(request.config.rootpath)}
    done = subprocess.run(
        [*launcher, "--nproc_per_node=2", *command], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote 11 rows") == 1
    assert_same(pd.read_csv("scores.csv"), runs.train.submission)


def test_the_second_table_keeps_the_encoding_that_it_was_trained_with(backbone):
    TOPICS.assign(task=TOPICS["task"] + " é").to_csv("topics.csv", index=False, encoding="cp1252")
    shared = {"id": "id", "test": TEST, "model": {"backbone": backbone()}, "join": "topics.csv", "join_on": "topic"}
    probe = finetune.probe(TRAIN, ["text", "task"], "score", encoding="cp1252", out="probe", **shared)
    for run in (probe, finetune.blend(probe, out="blend")):
        np.testing.assert_allclose(run.predict("new.csv")["score"], probe.submission["score"], rtol=1e-5)


def test_a_setting_for_another_kind_of_file_is_refused(runs):
    for source, setting in (("new.jsonl", "encoding"), ("new.xlsx#a", "encoding"), ("new.parquet", "columns")):
        with pytest.raises(UserError, match=f"{setting} does nothing"):
            finetune.predict(runs.train, source, output="scores.csv", **{setting: "cp1252"})
        with pytest.raises(UserError, match=f"data.{setting} does nothing"):
            finetune.probe(source, "text", "score", **{setting: "cp1252"})
