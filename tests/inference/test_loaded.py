import gc
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pytest
import torch
from pyarrow import parquet

import finetune
from finetune.errors import GpuFull, UserError
from finetune.inference import residents, stages
from finetune.inference.predictor import PredictOptions, predictor_for
from finetune.model.backbones.source import BackboneSource
from finetune.runs.files import read_json, write_json
from finetune.runtime.device import Compute
from finetune.training import fine_tuned
from tests import tiny

TEST = tiny.table(11, seed=1)[["id", "text"]]


def assert_submission(found, run):
    np.testing.assert_allclose(found["score"], finetune.load(run).submission["score"], rtol=1e-5)


def test_five_adapters_load_their_base_once(folds, loads, tmp_path, monkeypatch):
    run = finetune.load(folds(5, "lora"))
    loads.clear()
    with ThreadPoolExecutor(3) as threads:
        for found in [run.predict(TEST), *threads.map(run.predict, [TEST] * 6)]:
            assert_submission(found, run)
    for fold in (3, 0):
        held = run.rows["fold"] == fold
        found = run.predict(run.rows[held], models=f"fold-{fold}")
        np.testing.assert_allclose(found["score"], run.oof["pred_score"][held], rtol=1e-5)
    assert len(loads) == 1
    monkeypatch.setitem(stages.PART_CHARACTERS, "cpu", 300)
    assert_submission(pd.read_csv(finetune.predict(run, TEST, output=tmp_path / "scores.csv")), run)
    assert len(loads) == 2


def test_models_that_do_not_all_fit_take_turns(folds, loads, monkeypatch, capsys):
    run = finetune.load(folds())
    loads.clear()
    monkeypatch.setattr(residents, "free_bytes", lambda device: 0)
    for _ in range(2):
        assert_submission(run.predict(TEST), run)
        assert len(run._predictor._loaded) == 1
    assert len(loads) == 4 and capsys.readouterr().out.count("take turns") == 1


@pytest.mark.parametrize(("adapter", "stay"), [("lora", False), ("fp8", True), ("qlora", True)])
def test_a_quantised_model_needs_only_the_room_that_it_takes(backbone, monkeypatch, adapter, stay):
    source, compute = BackboneSource(backbone("llama")), Compute("fp32", device=torch.device("cpu"))
    whole = 4 * sum(each.numel() for each in source.skeleton.parameters())
    monkeypatch.setattr(residents, "free_bytes", lambda device: residents._WORKING_BYTES + 1.2 * whole)
    held = residents.Residents()
    for key in range(2):
        held.admit(key, source, compute, lambda: None, adapter)
    assert held.crowded != stay


def test_a_gpu_that_runs_out_of_memory_goes_on_with_one_model(folds, monkeypatch):
    run, build = finetune.load(folds()), fine_tuned.Regressor

    def room_for_one(*given, **named):
        if run._predictor._loaded:
            raise GpuFull("The GPU ran out of memory while loading.")
        return build(*given, **named)

    monkeypatch.setattr(fine_tuned, "Regressor", room_for_one)
    assert_submission(run.predict(TEST), run)


def test_weights_go_with_their_predictor_and_are_never_pickled(folds):
    run = finetune.load(folds())
    run.predict(TEST)
    packed = pickle.dumps(run)
    assert len(packed) < 1000
    assert_submission(pickle.loads(packed).predict(TEST), run)
    predictor = predictor_for(run, PredictOptions())
    model = weakref.ref(predictor._load("fold-0", 0))
    gc.collect()
    gc.disable()
    del predictor
    left = model()
    gc.enable()
    assert left is None


def test_text_names_the_inputs_column(folds):
    run, swapped = finetune.load(folds()), TEST.assign(body=TEST["text"], text="weak")
    found = run.predict(swapped, text="body", keep="text")
    assert_submission(found, run)
    assert set(found["text"]) == {"weak"}
    for source, settings, message in (
        (swapped.drop(columns="text"), {}, "name that in text"),
        (swapped, {"text": ["body", "text"]}, "reads 1: text"),
        (TEST, {"keep": "url"}, 'no column "url"'),
        (TEST.assign(score=1), {"keep": "score"}, "a column of the predictions"),
        (TEST, {"models": "fold-2"}, "fold-0, fold-1"),
        (TEST, {"output": "a.csv"}, "Use finetune.predict"),
    ):
        with pytest.raises(UserError, match=message):
            run.predict(source, **settings)


def test_kept_columns_are_copied_as_they_are(folds, tmp_path):
    kept = {"url": [" a ", None, "=1+1"], "views": [2**60 + 1, None, 3], "tags": [["a"], [], None]}
    parquet.write_table(pa.table({"text": list(TEST["text"][:3]), **kept}), source := tmp_path / "in.parquet")
    outputs = {
        kind: finetune.predict(folds(), source, keep=list(kept), output=tmp_path / f"out.{kind}")
        for kind in ("parquet", "jsonl", "csv")
    }
    assert list(pd.read_parquet(outputs["parquet"])) == ["id", *kept, "score"]
    assert parquet.read_table(outputs["parquet"], columns=list(kept)).to_pydict() == kept
    assert pa.json.read_json(outputs["jsonl"]).select(list(kept)).to_pydict() == kept
    written = pd.read_csv(outputs["csv"], dtype=str, keep_default_na=False)
    assert list(written["url"]) == [" a ", "", "'=1+1"] and list(written["views"]) == [str(2**60 + 1), "", "3"]


def test_a_notebook_shows_the_scores_with_names_as_text(folds, tmp_path):
    run = finetune.load(shutil.copytree(folds(), tmp_path / "<i>run"))
    record = read_json(run.path / "metrics.json")
    write_json(run.path / "metrics.json", record | {"targets": {"<script>": 0.5, "b": None}})
    page = run._repr_html_()
    assert f"<th>CV</th><td>{record['cv']:.4f}</td>" in page and "<td>undefined</td>" in page
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page
