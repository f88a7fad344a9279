"""Store small runs in the current format: `python -m tests.stored.make`.

Run it once, when the format's number goes up. A stored format is never made again: it stands for users' old runs.

`format-N` holds a finished run of each kind. `format-N-unfinished` holds interrupted runs and sweeps, what each gave
when left alone (`undisturbed/`), an export of the blend, and the commands that made both folders (`commands.json`).
"""

import json
import os
import shutil
import signal
from contextlib import chdir, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd

from finetune.cli import main
from tests import tiny

STORED = Path(__file__).resolve().parent

_SHARED = "data.id=id data.text=text model.backbone=backbone cv.folds=2"
_TABLE = f"data.train=train.csv data.test=test.csv data.targets=[score,size] {_SHARED}"
_QUICK = "train.epochs=4 train.batch_size=2 train.lr=1e-2 train.head_lr=5e-2"
FINISHED = {
    "train": f"train {_TABLE} {_QUICK} pooling=attention out=train",
    "adapter": f"train {_TABLE} {_QUICK} adapter=lora adapter.rank=2 out=adapter",
    "probe": f"probe {_TABLE} out=probe",
    "rescore": "rescore run=train infer.max_length=8 out=rescore",
    "blend": "blend runs=[train,adapter,probe] method=mean out=blend",
    "stack": "stack runs=[train,adapter,probe] out=stack",
}

_AWKWARD = f"data.train=train.parquet data.weight=weight {_SHARED} train.epochs=3 train.batch_size=4 train.head_lr=5e-2"
_SEARCH = "hydra/sweeper=optuna hydra.sweeper.n_trials=3 train.lr=tag(log,interval(1e-3,1e-2))"
UNFINISHED = {
    "averaged": f"train {_AWKWARD} data.targets=[score,size] train.lr=1e-2 train.ema=0.8 out=averaged",
    # With this seed, fold 1's best weights are neither its first nor its last, and only the checkpoint has them.
    "graded": f"train {_AWKWARD} data.targets=grade metric=qwk train.evals_per_epoch=2 train.keep=best "
    "train.lr=3e-2 adapter=lora adapter.rank=2 seed=3",
    "grid": f"train -m {_AWKWARD} data.targets=size train.lr=3e-3,1e-2",
    "search": f"train -m {_AWKWARD} data.targets=size {_SEARCH} out=search",
}


def save_backbone():
    tiny.save_backbone("backbone", hidden_size=8, num_hidden_layers=1, intermediate_size=8, initializer_range=0.5)


def save_exact_tokenizer():
    """Unlike the usual tiny one, it sees case, line ends and the way accents are stored."""
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    words = [*special.values(), *tiny.GOOD, *tiny.BAD, *tiny.PLAIN, "caf", "cafe", *" .!\r\n\u00e9\u0301"]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex("[A-Za-z]+|[^A-Za-z]"), "isolated")
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained("backbone")


def awkward_table():
    """Rows that a later release may well read, weight or split in another way. A stored run must not notice."""
    rows = tiny.table(22, longest=16).drop(columns="topic")
    rows.loc[::3, "text"] += "\r\nthe point.\r\n"
    rows.loc[1::4, "text"] += " cafe\u0301"
    rows.loc[2, "text"] += " caf\u00e9"
    shouted = rows[:4].assign(text=rows["text"].str.upper())
    punctuated = rows[4:8].assign(text=rows["text"].str.replace(".", "!") + "!")
    rows = pd.concat([rows, shouted, punctuated], ignore_index=True)
    rows = rows.assign(id=[f"row-{index:02}" for index in rows.index], weight=1 + rows.index % 3 / 2)
    rows["grade"] = 1 + pd.qcut(rows["score"].rank(method="first"), 6, labels=False)
    rows.loc[10, ["weight", "score", "size", "grade"]] = 0, 50, 99_000, 9
    return rows


@contextmanager
def before_backward(action):
    """Call `action` whenever a model is about to learn. Hooking torch keeps this apart from the package's layout."""
    import torch

    backward = torch.Tensor.backward

    def hooked(*arguments, **options):
        action()
        return backward(*arguments, **options)

    with patch.object(torch.Tensor, "backward", hooked):
        yield


def interrupt(command):
    """Stop part-way through an epoch of fold 1: of the run, or of a sweep's second trial."""

    def models():
        return len(list(Path().rglob("summary.json")))

    wanted, passes = models() + (3 if "-m" in command.split() else 1), []

    def stop_in_time():
        passes.append(models())
        if passes.count(wanted) == 9:
            signal.raise_signal(signal.SIGINT)

    with before_backward(stop_in_time):
        assert main(command.split()) == 128 + signal.SIGINT


def make_finished():
    save_backbone()
    tiny.table(24, longest=16).to_csv("train.csv", index=False)
    tiny.table(6, seed=1, longest=16).drop(columns=["score", "size"]).to_csv("test.csv", index=False)
    for command in FINISHED.values():
        assert main(command.split()) == 0


def make_unfinished(finished):
    save_backbone()
    save_exact_tokenizer()
    awkward_table().to_parquet("train.parquet", index=False)
    here = Path.cwd()
    for name, command in UNFINISHED.items():
        with scratch():
            shutil.copytree(here / "backbone", "backbone")
            shutil.copy(here / "train.parquet", ".")
            assert main(command.split()) == 0
            for file in [*Path().rglob("oof.csv"), *Path().rglob("fold-1/curves.json")]:
                (folder := here / "undisturbed" / name / file.parent).mkdir(parents=True)
                shutil.copy(file, folder)
        interrupt(command)
    with scratch():
        shutil.copytree(finished, ".", dirs_exist_ok=True)
        assert main(["export", "run=blend", "out=export"]) == 0
        store("export", here / "export")
    Path("commands.json").write_text(json.dumps(FINISHED | UNFINISHED, indent=2) + "\n")


@contextmanager
def scratch():
    with TemporaryDirectory() as work, chdir(work):
        yield


def store(folder, to):
    """Copy `folder`, with paths made relative to the working folder."""
    for file in (each for pattern in ("*.json", "*.yaml", "*.md") for each in Path(folder).rglob(pattern)):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        assert bytes(Path.cwd()) not in file.read_bytes(), f"{file} holds a path of this machine"
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns(".locks", "*.whl"))


if __name__ == "__main__":
    with TemporaryDirectory() as cache:
        os.environ["FINETUNE_EMBEDDINGS"] = cache
        with scratch():
            make_finished()
            finished = STORED / f"format-{json.loads(Path('train/run.json').read_text())['format']}"
            if not finished.exists():
                store(".", finished)
        with scratch():
            make_unfinished(finished)
            store(".", f"{finished}-unfinished")
