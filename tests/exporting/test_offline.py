import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import finetune
from finetune.errors import UserError
from tests import tiny
from tests.runs import made

TRAIN = tiny.table(30).assign(text=lambda rows: rows["text"] + " confidential", id=lambda rows: "pupil " + rows["id"])
TEST = tiny.table(7, seed=1).drop(columns=["score", "size"])

POOLING = """
from finetune.model.pooling import MeanPooling

class Doubled(MeanPooling):
    def forward(self, *arguments):
        return 2 * super().forward(*arguments)
"""

# Stands in for a machine without these libraries or a network.
OFFLINE = """
import socket, sys
sys.modules.update(dict.fromkeys(["hydra", "omegaconf", "wandb", "datasets", "lightgbm"]))
socket.socket.connect = socket.getaddrinfo = None
"""


@pytest.fixture(scope="module")
def made_here(backbone, tmp_path_factory):
    """A blend of every kind of member and its exports. All that it was made from is then deleted."""
    folder = tmp_path_factory.mktemp("export")
    work = folder / "work"
    shutil.copytree(backbone(), work / "backbone")
    (work / "heads.py").write_text(POOLING)
    shared = {"id": "id", "test": TEST, "model": {"backbone": work / "backbone"}, "cv": {"folds": 2}}

    def train(name, *overrides):
        overrides = ["train.epochs=1", "train.lr=1e-2", *overrides]
        return finetune.train(TRAIN, "text", "score", out=work / name, overrides=overrides, **shared)

    own = train("own", f"pooling._target_={work}/heads.py:Doubled")
    adapters = [train(f"lora-{rank}", "adapter=lora", f"adapter.rank={rank}") for rank in (2, 4)]
    rescored = finetune.rescore(adapters[0], max_length=10, out=work / "rescored")
    probe = finetune.probe(TRAIN, "text", "score", out=work / "probe", **shared)
    (useless := work / "useless").mkdir()
    own.oof.assign(pred_score=99.0).to_csv(useless / "oof.csv", index=False)
    best = finetune.blend([useless, probe], method="best", out=work / "best")
    blend = finetune.blend([own, *adapters, rescored, best], method="mean", out=work / "blend")
    for name, half in (("first", False), ("half", True)):
        finetune.export(blend, out=folder / name, half=half)
    before = made.contents(folder / "first")
    finetune.export(blend, out=folder / "first")
    assert made.contents(folder / "first") == before
    for run, out, message in ((own, "first", "another export"), (blend, "work", "not an empty folder")):
        with pytest.raises(UserError, match=message):
            finetune.export(run, out=folder / out)
    (empty := folder / "empty").mkdir()
    with chdir(empty), pytest.raises(UserError, match="working folder"):
        finetune.export(own, out=".")
    shutil.rmtree(own.path / "fold-1/backbone")
    with pytest.raises(UserError, match="lost some weights of fold-1"):
        finetune.export(blend, out=folder / "none")
    own.drop_weights()
    with pytest.raises(UserError, match="weights were dropped"):
        finetune.export(blend, out=folder / "none")
    result = SimpleNamespace(bundle=folder / "moved", half=folder / "half", submission=blend.submission)
    shutil.rmtree(work)
    (folder / "first").rename(result.bundle)
    return result


def test_the_lines_to_paste_work_offline_from_the_bundles_own_wheel(made_here, tmp_path):
    pytest.importorskip("pip")
    lines = re.findall(r"```python\n(.*)```", (made_here.bundle / "README.md").read_text(), re.DOTALL)[0]
    lines = re.sub(r"(?m)^bundle = .*", f"bundle = {str(made_here.bundle)!r}", lines)
    TEST.to_csv(tmp_path / "test.csv", index=False)
    site = str(tmp_path / "site")
    Path(site).mkdir()
    settings = {"PIP_TARGET": site, "PYTHONPATH": site, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    program = f"{OFFLINE}\n{lines}\nassert finetune.__file__.startswith({site!r})"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | settings, check=True)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "submission.csv"), made_here.submission, rtol=1e-5)


def test_half_precision_is_smaller_and_close(made_here):
    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("model.safetensors"))

    assert size(made_here.half) < 0.6 * size(made_here.bundle)
    found = finetune.load(made_here.half, trust_code=True).predict(TEST)
    pd.testing.assert_frame_equal(found, made_here.submission, atol=0.01)


def test_the_users_code_runs_only_when_trusted(made_here):
    with pytest.raises(UserError, match="trust_code"):
        finetune.load(made_here.bundle).predict(TEST)


def test_it_holds_what_predicts_once_and_none_of_the_users_rows(made_here):
    files = made.contents(made_here.bundle)
    assert not [name for name, content in files.items() if b"confidential" in content or b"pupil" in content]
    assert not [name for name in files if re.search(r"\.(parquet|csv)$|fitted\.json|predictions|useless", name)]
    assert len(list(made_here.bundle.glob("members/*"))) == 6
    assert len(list(made_here.bundle.glob("**/base-*"))) == 1
    assert json.loads((made_here.bundle / "metrics.json").read_text())["cv"] > 0
    with pytest.raises(UserError, match="is an export"):
        finetune.blend(made_here.bundle)


def test_the_wheel_is_the_whole_package(made_here):
    names = zipfile.ZipFile(next(made_here.bundle.glob("*.whl"))).namelist()
    for pattern in (r"finetune/conf/pooling/.*yaml", r"finetune/reporting/.*html", r"hydra_plugins/.*/sweeper\.py"):
        assert any(re.fullmatch(pattern, name) for name in names)
    assert not [name for name in names if name.endswith(".pyc")]


def test_a_qlora_run_its_rescore_and_a_stack_each_predict_after_a_move(backbone, tmp_path):
    pytest.importorskip("bitsandbytes")
    work = tmp_path / "work"
    shutil.copytree(backbone(), work / "backbone")
    shared = {"id": "id", "test": TEST, "model": {"backbone": work / "backbone"}, "cv": {"folds": 2}}
    quick = ["train.epochs=1", "train.lr=1e-2"]
    qlora = finetune.train(TRAIN, "text", "score", adapter="qlora", out=work / "qlora", overrides=quick, **shared)
    probe = finetune.probe(TRAIN, "text", "score", out=work / "probe", **shared)
    runs = [qlora, probe, finetune.rescore(qlora, max_length=10, out=work / "rescored")]
    runs.append(finetune.stack(runs, out=work / "stack"))
    expected = {finetune.export(run, out=tmp_path / "here" / run.path.name).name: run.submission for run in runs}
    shutil.rmtree(work)
    (tmp_path / "here").rename(tmp_path / "there")
    for name, submission in expected.items():
        pd.testing.assert_frame_equal(finetune.load(tmp_path / "there" / name).predict(TEST), submission, rtol=1e-5)
