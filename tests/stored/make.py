"""Store one small run of each kind in the current format: `python -m tests.stored.make`.

Run it once, when the format's number goes up. A stored format is never made again: it stands for users' old runs.
"""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import finetune
from finetune.runs.places import FORMAT
from tests import tiny


def make_runs():
    tiny.save_backbone("backbone", hidden_size=8, num_hidden_layers=1, intermediate_size=8, initializer_range=0.5)
    tiny.table(24, longest=16).to_csv("train.csv", index=False)
    tiny.table(6, seed=1, longest=16).drop(columns=["score", "size"]).to_csv("test.csv", index=False)
    table = "train.csv", "text", ["score", "size"]
    shared = {"id": "id", "test": "test.csv", "model": {"backbone": "backbone"}, "cv": {"folds": 2}}
    quick = ["train.epochs=4", "train.batch_size=2", "train.lr=1e-2", "train.head_lr=5e-2"]
    finetune.train(*table, out="train", overrides=[*quick, "pooling=attention"], **shared)
    finetune.train(*table, out="adapter", overrides=[*quick, "adapter=lora", "adapter.rank=2"], **shared)
    finetune.probe(*table, out="probe", **shared)
    finetune.rescore("train", max_length=8, out="rescore")
    finetune.blend(["train", "adapter", "probe"], method="mean", out="blend")
    finetune.stack(["train", "adapter", "probe"], out="stack")


if __name__ == "__main__":
    with TemporaryDirectory() as work, TemporaryDirectory() as cache, chdir(work):
        os.environ["FINETUNE_EMBEDDINGS"] = cache
        make_runs()
        for file in (each for pattern in ("*.json", "*.yaml", "*.md") for each in Path().rglob(pattern)):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        shutil.copytree(work, Path(__file__).with_name(f"format-{FORMAT}"), ignore=shutil.ignore_patterns(".locks"))
