"""A bundle predicts, and finetune trains, under the libraries of Kaggle and Colab. torch stays this environment's."""

import json
import os
import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import finetune
from tests import tiny
from tests.notebooks.overlays import AVAILABLE, NOTEBOOKS, overlay, pins

pytestmark = [pytest.mark.pretrained, pytest.mark.skipif(not AVAILABLE, reason="needs Python 3.11 or 3.12")]

TEST = tiny.table(7, seed=1).drop(columns=["score", "size"])
# DeBERTa-v3's tokenizer folds such letters to plain ones, but not as transformers 5.0 builds it.
TEST.loc[0, "text"] = "a ﬂuent ｓｔｏｒｙ… with\u00a0a ｃｌｅａｒ point"
TRAIN = tiny.table(16)
MEMBERS = {"deberta-v3": "train", "modernbert": "train", "qwen3": "train", "bert": "probe"}

# One process does it all, since importing these libraries takes longer than using them.
NOTEBOOK = """
import json, socket, sys
from importlib.metadata import version

socket.socket.connect = socket.getaddrinfo = None
given = json.load(sys.stdin)
assert [each for each in given["pins"] if version(each.split("==")[0]) != each.split("==")[1]] == []

exec(given["lines"])
assert finetune.__file__.startswith(given["site"])
assert not {"hydra", "omegaconf", "wandb", "datasets"} & sys.modules.keys()

import datasets, pandas

rows = datasets.Dataset.from_pandas(pandas.read_csv("train.csv"))
for command, settings in given["jobs"]:
    getattr(finetune, command)(rows, test="test.csv", **settings)
finetune.blend([settings["out"] for _, settings in given["jobs"]], method="mean", out="blend")
finetune.report("blend", output="report.html")
"""


def with_debertas_tokenizer(backbone, folder):
    from sentencepiece import SentencePieceNormalizer
    from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec
    from transformers import DebertaV2Tokenizer

    rules = NormalizerSpec.FromString(SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_normalizer_spec())
    words = [f"▁{each}" for each in tiny.GOOD + tiny.BAD + tiny.PLAIN]
    vocab = [(each, 0.0) for each in ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", "▁", ".", *words]]
    shutil.copytree(backbone, folder, ignore=shutil.ignore_patterns("tokenizer*"))
    DebertaV2Tokenizer(vocab=vocab, _spm_precompiled_charsmap=rules.precompiled_charsmap).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def made_here(backbone, tmp_path_factory):
    """A blend of fine-tuned, LoRA and probe members: its bundle, its submission, and the calls that made them."""
    folder = tmp_path_factory.mktemp("notebooks")
    backbones = {family: backbone(family) for family in MEMBERS}
    backbones["deberta-v3"] = with_debertas_tokenizer(backbones["deberta-v3"], folder / "deberta")
    jobs, runs = [], []
    for family, command in MEMBERS.items():
        overrides = [f"model.backbone={backbones[family]}", "cv.folds=2"]
        overrides += ["train.epochs=1", "train.lr=1e-2", "train.head_lr=1e-2"] * (command == "train")
        overrides += ["adapter=lora"] * (family in tiny.DECODERS)
        settings = {"text": "text", "targets": "score", "id": "id", "overrides": overrides}
        runs.append(getattr(finetune, command)(TRAIN, test=TEST, out=folder / "runs" / family, **settings))
        jobs.append((command, settings | {"out": family}))
    blend = finetune.blend(runs, method="mean", out=folder / "runs/blend")
    finetune.export(blend, out=folder / "bundle")
    submission = blend.submission
    shutil.rmtree(folder / "runs")
    return folder / "bundle", submission, jobs


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_the_pasted_lines_and_training_give_the_same_scores_as_here(notebook, made_here, tmp_path):
    bundle, submission, jobs = made_here
    (lines,) = re.findall(r"```python\n(.*?)```", (bundle / "README.md").read_text(), re.DOTALL)
    TEST.to_csv(tmp_path / "test.csv", index=False)
    TRAIN.to_csv(tmp_path / "train.csv", index=False)
    (site := tmp_path / "site").mkdir()
    path = [site, overlay(notebook), overlay("both"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, path)), "PIP_TARGET": str(site)}
    variables |= {"HF_HOME": str(tmp_path / "hub"), "FINETUNE_EMBEDDINGS": str(tmp_path / "embeddings")}
    given = {"pins": pins(notebook) + pins("both"), "lines": lines, "site": str(site), "jobs": jobs}
    program = [sys.executable, "-c", NOTEBOOK]
    subprocess.run(program, input=json.dumps(given), text=True, cwd=tmp_path, env=os.environ | variables, check=True)

    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "submission.csv"), submission, rtol=0, atol=1e-5)
    # A run trained there has that version's tokenizer, which may read the first row otherwise.
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "blend/submission.csv")[1:], submission[1:], rtol=0, atol=1e-3)
    assert submission["score"].std() > 0.01
    assert "deberta-v3" in (tmp_path / "report.html").read_text()
