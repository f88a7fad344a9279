import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file

import finetune
from finetune.errors import UserError
from finetune.exporting import conversion, int8
from finetune.tables.categories import feature_values
from tests import tiny
from tests.notebooks.overlays import overlay
from tests.runs import made

pytest.importorskip("onnxruntime")

STORED = Path(__file__).parents[1] / "stored" / "format-2"
TRAIN = tiny.table(24).assign(
    text=lambda rows: rows["text"] + " confidential",
    id=lambda rows: "pupil " + rows["id"],
    other=tiny.table(24, seed=2, longest=20)["text"],
    age=np.arange(24.0),
    size=lambda rows: rows["size"] / 1e4,
)
ODD = [
    "",
    "clear",
    "a [SEP] story [PAD]",
    unicodedata.normalize("NFD", " café.\r\n\r\nvivid "),
    "vague idea " * 80 + "vivid",
]
NEW = pd.DataFrame({"text": [*ODD, *tiny.table(4, seed=1)["text"]], "age": [np.nan, *range(8)]}).assign(
    other=lambda rows: rows["text"].to_numpy()[::-1]
)
PAIR = "data.text=[text,other]"

# Runs each model card's lines, and then `pipeline`, where finetune cannot be imported.
ELSEWHERE = """
import pickle, sys
sys.modules.update(dict.fromkeys(["finetune", "peft"]))
from transformers import pipeline

found = {}
for name, (lines, piped) in pickle.load(open("jobs.pickle", "rb")).items():
    exec(lines, variables := {})
    found[name] = [variables["scores"].tolist()]
    if piped:
        classify = pipeline("text-classification", variables["folder"], trust_remote_code="trust_remote" in lines)
        results = classify(piped, top_k=None, truncation=True, batch_size=2)
        found[name].append([{each["label"]: each["score"] for each in row} for row in results])
pickle.dump(found, open("found.pickle", "wb"))
"""


@pytest.fixture
def train(trained):
    def one_model(*overrides, rows=TRAIN, **values):
        usual = {"cv.folds": 0, "train.max_length": 48, "train.lr": 3e-3, "train.head_lr": 2e-2}
        text = {"text": None} if any(each.startswith(("data.text", "data.template")) for each in overrides) else {}
        return finetune.load(trained(*overrides, train=rows, **usual | text | values).path, trust_code=True)

    return one_model


def card_lines(folder, run, rows, columns=None):
    """The model card's own lines, with `rows` in place of its example."""
    columns = columns or run.data.text_columns
    values = {
        "folder": str(folder),
        "texts": rows[columns[0]].tolist() if len(columns) == 1 else list(map(tuple, rows[columns].to_numpy())),
        "rows": rows[columns].to_dict("records"),
        "features": feature_values(rows, run.data).tolist(),
    }
    (lines,) = re.findall(r"```python\n(.*)```", (folder / "README.md").read_text(), re.DOTALL)
    lines = re.sub(r"(?m)^(\w+) = ('|\[['({[])(?!.* for row in).*", lambda at: f"{at[1]} = {values[at[1]]!r}", lines)
    return f"from math import nan\n{lines}"


def assert_same(folder, run, rows=NEW, tolerance=1e-4):
    exec(card_lines(folder, run, rows), variables := {})
    expected = run.predict(rows)[run.task.outputs].to_numpy()
    assert expected.std(0).min() > 10 * tolerance
    for found in (variables["scores"], finetune.load(folder).predict(rows)[run.task.outputs]):
        np.testing.assert_allclose(np.asarray(found), expected, atol=tolerance, rtol=0)


def test_both_formats_give_the_runs_scores_where_finetune_is_not_installed(train, tmp_path):
    runs = {
        "deberta-v3": train("pooling=attention", "pooling.layers=[0,-1]", "pooling.mix=learned", family="deberta-v3"),
        "roberta": train(PAIR, "pooling=stock", family="roberta"),
        "bert": train(PAIR, "pooling=per_target", "pooling.part=other", "data.features=[age]", "loss=bce"),
        "modernbert": train("data.cut=end", family="modernbert"),
        "qwen3": train(PAIR, "adapter=lora", "pooling=last", family="qwen3"),
    }
    jobs = {}
    for name, run in runs.items():
        texts = NEW[["text", "other"]].rename(columns={"other": "text_pair"}).to_dict("records")
        piped = [] if run.data.features else texts if len(run.data.text) == 2 else NEW["text"].tolist()
        for kind in ("transformers", "onnx"):
            folder = finetune.export(run, format=kind, out=tmp_path / f"{name}-{kind}")
            jobs[name, kind] = card_lines(folder, run, NEW), kind == "transformers" and piped
            for content in made.contents(folder).values():
                assert not re.search(b"confidential|pupil|" + re.escape(bytes(tmp_path.parent)), content)
    assert not list((tmp_path / "roberta-transformers").glob("*.py"))

    (tmp_path / "jobs.pickle").write_bytes(pickle.dumps(jobs))
    settings = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "PYTHONPATH": ""}
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, env=os.environ | settings, check=True)
    found = pickle.loads((tmp_path / "found.pickle").read_bytes())
    assert found.keys() == jobs.keys()
    for (name, kind), (scores, *piped) in found.items():
        expected = runs[name].predict(NEW)[["score", "size"]]
        assert expected.std().min() > 1e-3
        opened = finetune.load(tmp_path / f"{name}-{kind}").predict(NEW)[["score", "size"]]
        for each in (scores, opened, *(pd.DataFrame(each)[["score", "size"]] for each in piped)):
            np.testing.assert_allclose(each, expected, atol=1e-4, rtol=0, err_msg=f"{name} as {kind}")


@pytest.mark.parametrize("family", ["bert", "deberta-v3", "distilbert", "electra", "modernbert", "gemma2", "qwen2"])
def test_a_stock_head_loads_as_its_familys_own_class(train, family, tmp_path):
    run = train("pooling=stock", family=family, rows=TRAIN[:16])
    out = finetune.export(run, format="transformers", out=tmp_path / "model")
    assert not list(out.glob("*.py")) and "trust_remote_code" not in (out / "README.md").read_text()
    assert_same(out, run, NEW[1:])


def test_a_stock_head_has_a_sigmoid_only_for_labels_from_0_to_1(train, tmp_path):
    run = train("pooling=stock", "loss=bce", rows=TRAIN.assign(score=TRAIN["score"] > 3, size=[0, 1] * 12))
    assert_same(finetune.export(run, format="transformers", out=tmp_path / "chances"), run)
    with pytest.raises(UserError, match="do not run from 0 to 1"):
        finetune.export(train("pooling=stock", "loss=bce"), format="transformers", out=tmp_path / "model")


@pytest.mark.parametrize(
    ("task", "kind", "more"),
    [
        ("grades", "transformers", {"features": ["topic"]}),
        ("classes", "transformers", {"pooling": "stock"}),
        ("classes", "transformers", {}),
        ("classes", "onnx", {}),
        ("comparisons", "transformers", {"pooling": "stock", "context": "topic"}),
    ],
)
def test_an_export_follows_the_task(train, task, kind, more, tmp_path):
    run, rows = train(rows=tiny.labelled(16), **tiny.TASKS[task], **more), tiny.labelled(6, seed=1)
    out = finetune.export(run, format=kind, out=tmp_path / "model")
    columns, labels, names = {
        "grades": (["text"], ["grade"], ["grade"]),
        "classes": (["text"], ["high", "low", "mid"], ["level_high", "level_low", "level_mid"]),
        "comparisons": (["topic", "text"], ["score"], ["score"]),
    }[task]
    exec(card_lines(out, run, rows, columns), variables := {})
    expected = run.predict(rows.drop(columns="other"), **{"raw": True} if task == "grades" else {})[names]
    assert expected.std().min() > 1e-4
    np.testing.assert_allclose(np.asarray(variables["scores"]), expected, atol=1e-5)
    if kind == "transformers":
        config = variables["model"].config
        assert list(config.id2label.values()) == labels
        assert getattr(config, "thresholds", None) == (run.thresholds() if task == "grades" else None)


def test_qlora_merges_into_the_dequantised_base(train, tmp_path):
    pytest.importorskip("bitsandbytes")
    run = train("adapter=qlora", "pooling=stock", family="llama")
    out = finetune.export(run, format="transformers", out=tmp_path / "model")
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert_same(out, run, NEW[1:])


def test_the_tokenizer_holds_fixed_parts_and_replacements_and_the_caller_fills_in_the_rest(train, tmp_path):
    whole = {"template": {"ask": "the point", "text": "{text}"}, "replace": [["vague|dull", "zebra"]], "text": None}
    run = train("pooling=max", family="llama", **whole)
    assert_same(finetune.export(run, format="onnx", out=tmp_path / "whole"), run)

    mixed = {"template": {"all": "the 'idea': {text} | {other}!"}, "replace": [["(clear) ", r"\1, "]], "text": None}
    run = train("pooling=stock", **mixed)
    with pytest.raises(UserError, match=r"data\.template\.all .* filled=true"):
        finetune.export(run, format="transformers", out=tmp_path / "mixed")
    assert_same(finetune.export(run, format="transformers", filled=True, out=tmp_path / "mixed"), run)


def test_a_control_token_that_is_also_a_word_is_spelled_out_as_in_the_run(train, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    controls = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    pieces = [(each, 0.0) for each in controls.values()] + [(each, -5.0) for each in "▁[]SEPADabcdefghilmnoprstuvy."]
    core = Tokenizer(models.Unigram(pieces, 3))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    folder = tiny.save_backbone(tmp_path / "unigram")
    PreTrainedTokenizerFast(tokenizer_object=core, **controls).save_pretrained(folder)
    run = train(f"model.backbone={folder}", "pooling=stock", rows=TRAIN[:16])
    assert_same(finetune.export(run, format="transformers", out=tmp_path / "model"), run)


def test_an_own_pooling_is_traced_into_onnx_and_an_empty_text_is_scored(train, tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n\nclass Spread(torch.nn.Module):\n    def forward(self, hidden, batch):\n"
        "        return batch.texts.mean((hidden - batch.texts.spread(batch.texts.first(hidden))).abs() + hidden)\n"
    )
    run = train(f"pooling._target_={tmp_path}/own.py:Spread", family="llama")
    for settings, message in (({}, "trust_code=true"), ({"trust_code": True}, "Use format=onnx")):
        with pytest.raises(UserError, match=message):
            finetune.export(run, format="transformers", out=tmp_path / "model", **settings)
    out = finetune.export(run, format="onnx", trust_code=True, out=tmp_path / "model")
    assert_same(out, run)


def test_int8_is_close_and_smaller_and_keeps_a_sensitive_layer_in_float32(train, backbone, tmp_path):
    import onnx
    from transformers import AutoModel

    # Huge inputs to one layer, which cancel in its outputs: rounding them drowns the rest.
    model = AutoModel.from_pretrained(backbone())
    layer = model.encoder.layer[2]
    with torch.no_grad():
        layer.intermediate.dense.weight[1] = layer.intermediate.dense.weight[0] = 3000 * torch.randn(32)
        layer.output.dense.weight[:, 1] = -layer.output.dense.weight[:, 0] * (1 + 1e-4)
        layer.intermediate.dense.weight[1] /= 7
        layer.output.dense.weight[:, 1] *= 7
    model.save_pretrained(tmp_path / "spiky")
    tiny.tokenizer().save_pretrained(tmp_path / "spiky")
    frozen = {"model.backbone": tmp_path / "spiky", "model.freeze_layers": 3, "train.lr": None}
    run = train(rows=tiny.table(96), targets=["score"], **frozen)
    out = finetune.export(run, format="onnx", int8=True, out=tmp_path / "int8")

    count = int(re.search(r"(\d+) of its 18 linear layers are in int8", (out / "README.md").read_text())[1])
    weights = [each for each in onnx.load(out / "model.onnx").graph.node if each.op_type == "DequantizeLinear"]
    names = [each.name for each in weights]
    assert 10 <= count < 18 and any("layer.1/output/dense" in name for name in names)
    assert not any("layer.2/output/dense" in name for name in names)

    rows, scores = tiny.table(40, seed=5), []
    for some in (rows, rows[:1]):
        exec(card_lines(out, run, some), variables := {})
        scores.append(variables["scores"][:, 0])
    expected = run.predict(rows)["score"]
    assert 0 < np.sqrt(((scores[0] - expected) ** 2).mean()) < 0.06 * expected.std()
    assert abs(scores[1][0] - scores[0][0]) < 0.01 * expected.std()


def test_an_export_that_drifts_is_refused_and_leaves_nothing(tmp_path, monkeypatch):
    def export(**settings):
        with pytest.raises(UserError, match="drifts from"):
            finetune.export(STORED / "train", models=["fold-0"], max_length=64, out=tmp_path / "model", **settings)
        assert not list(tmp_path.iterdir())

    monkeypatch.setattr("finetune.exporting.standard_formats._AIMS", [np.inf])
    monkeypatch.setattr(int8, "_LARGEST_WEIGHT", 1)
    export(format="onnx", int8=True)
    merged = conversion._merged_weights
    monkeypatch.setattr(conversion, "_merged_weights", lambda run: {k: 1.02 * v for k, v in merged(run).items()})
    export(format="transformers")


def test_one_fold_of_a_stored_run_has_a_card_and_can_be_halved(tmp_path):
    run, settings = finetune.load(STORED / "train"), {"format": "transformers", "models": ["fold-1"], "half": True}
    settings["max_length"] = 64
    out = finetune.export(run, out=tmp_path / "model", **settings)
    _, header, card = (out / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["library_name"] == "transformers" and "base_model" not in header
    for score in (run.metrics["cv"], run.metrics["folds"]["1"]):
        assert f"{score:,.4f}" in card
    stored = load_file(out / "model.safetensors")
    assert {each.dtype for name, each in stored.items() if name.startswith("backbone.")} == {torch.float16}

    finetune.export(run, out=out, **settings)
    with pytest.raises(UserError, match="another export"):
        finetune.export(run, out=out, **settings | {"models": ["fold-0"]})
    (out / "scaling.py").unlink()
    with pytest.raises(UserError, match=r"scaling\.py is missing"):
        finetune.export(run, out=out, **settings)


def test_an_exported_model_is_known_as_a_backbone_that_has_seen_its_rows(train, trained, tmp_path):
    out = finetune.export(train("pooling=stock"), format="transformers", out=tmp_path / "model")
    with pytest.raises(UserError, match="CV score would be too good"):
        trained(f"model.backbone={out}", train=TRAIN)


@pytest.mark.parametrize(
    ("run", "settings", "message"),
    [
        ("train", {}, r"mean of 2 models.*finetune refit.*models=\[fold-1\]"),
        ("train", {"models": ["fold-2"]}, 'no model "fold-2"'),
        ("train", {"models": ["fold-0", "fold-1"]}, "names 2 models"),
        ("train", {"models": ["fold-0"]}, "no windows. Add max_length=64"),
        ("train", {"models": ["fold-0"], "max_length": 64, "filled": True}, "does nothing"),
        ("blend", {}, "is a blend.*finetune refit.*format=bundle"),
        ("probe", {}, "is a probe"),
        ("train", {"format": "transformers", "int8": True}, "Add format=onnx"),
        ("train", {"format": "bundle", "models": ["fold-0"]}, "models does nothing in a bundle"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_with_the_way_out(run, settings, message, tmp_path):
    with pytest.raises(UserError, match=message):
        finetune.export(STORED / run, out=tmp_path / "model", **{"format": "onnx"} | settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["pooling=two_stage"], "where a sentence ends"),
        (["data.text=[text,other,topic]"], "3 parts"),
        ([PAIR, "data.cut_order=[other]"], "cut_order"),
        ([PAIR, "data.swap=[text,other]"], "both orders"),
        (["data.cut=both"], "both ends"),
    ],
)
def test_an_input_that_a_stock_tokenizer_cannot_make_is_refused(train, overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        finetune.export(train(*overrides, rows=TRAIN[:4]), format="onnx", out=tmp_path / "model")


def test_an_export_opens_without_running_its_code_and_says_what_it_cannot_do(train, tmp_path):
    run = train("cv.folds=2")
    out = finetune.export(run, format="transformers", models="fold-0", out=tmp_path / "model")
    widths = re.search(r"\| `score` \| \S+ \| ±(\S+)", (out / "README.md").read_text())[1]
    (out / "modeling_scorer.py").write_text("raise SystemExit")
    found = finetune.load(out).predict(NEW, interval=0.9)
    np.testing.assert_allclose(found["score_high"] - found["score"], float(widths), rtol=1e-3)
    refused = {
        "holds one model": lambda: finetune.load(out).predict(NEW, models="fold-0"),
        "already in format=transformers": lambda: finetune.export(out, out=tmp_path / "bundle"),
        "no rows to train on": lambda: finetune.refit(out),
        "no record of its training rows": lambda: train(**{"pseudo.teachers": out, "pseudo.pool": NEW}),
        "is an export": lambda: finetune.blend([out, run], out=tmp_path / "blend"),
    }
    for message, call in refused.items():
        with pytest.raises(UserError, match=message):
            call()
    os.truncate(out / "model.safetensors", 100)
    with pytest.raises(UserError, match="not whole: model"):
        finetune.load(out).predict(NEW)
    shutil.rmtree(out / "finetune-records")
    with pytest.raises(UserError, match="Export the run again"):
        finetune.load(out)


def test_an_export_that_cuts_texts_sooner_has_intervals_only_from_errors_at_that_length(train, tmp_path, capsys):
    run, settings = train("cv.folds=2"), {"format": "transformers", "models": "fold-0"}
    out = finetune.export(run, max_length=12, out=tmp_path / "short", **settings)
    assert "finetune rescore" in capsys.readouterr().out and "## Intervals" not in (out / "README.md").read_text()
    with pytest.raises(UserError, match="no held-out errors at its length"):
        finetune.load(out).predict(NEW, interval=0.9)
    short = finetune.refit(finetune.rescore(run, max_length=12, out=tmp_path / "rescored"), out=tmp_path / "final")
    found = finetune.load(finetune.export(short, format="transformers", out=tmp_path / "model")).predict(
        NEW, interval=0.9
    )
    pd.testing.assert_frame_equal(found, short.predict(NEW, interval=0.9), atol=1e-4)


@pytest.mark.pretrained
def test_the_card_s_lines_work_with_the_newest_tokenizers(train, tmp_path):
    lines, expected = ["import json, tokenizers", "assert tokenizers.__version__ >= '1'", "found = []"], []
    for family, more in {"deberta-v3": [], "bert": [PAIR], "roberta": [], "qwen3": ["pooling=last"]}.items():
        run = train(*more, family=family)
        lines += [
            card_lines(finetune.export(run, format="onnx", out=tmp_path / family), run, NEW),
            "found.append(scores.tolist())",
        ]
        expected.append(run.predict(NEW)[["score", "size"]])
    script, environment = (
        "\n".join([*lines, "print(json.dumps(found))"]),
        os.environ | {"PYTHONPATH": str(overlay("serving"))},
    )
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout.splitlines()[-1]), expected, atol=1e-4)
