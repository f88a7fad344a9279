import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from finetune import cli
from finetune.commands import COMMANDS
from finetune.config.parse import dotted_keys
from tests import tiny
from tests.runs import made

DATA = ["data.train=a.csv", "data.text=text", "data.targets=score"]


def test_the_overview_names_every_command(capsys):
    assert cli.main([]) == 0
    shown = capsys.readouterr().out
    assert all(f"  {name} " in shown for name in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_help_lists_every_setting(command, capsys):
    assert cli.main([command.name, "--help"]) == 0
    shown = capsys.readouterr().out
    assert all(f"  {key}=" in shown for key in dotted_keys(command.settings))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], 'Did you mean "train"?'),
        (["train"], "data.train is not set"),
        (["predict", "runs/base", "new.csv"], "For example: finetune predict run=runs/base input="),
        (["train", *DATA, "model=MiniLM"], 'Did you mean "minilm"?'),
        (["train", *DATA, "--epochs", "3"], "key=value, with no dashes"),
        (["train", *DATA, "train.epoch=3"], 'Did you mean "train.epochs"?'),
        (["train", *DATA, "--config-dir", "nowhere"], "nowhere does not exist"),
        (["train", *DATA], "a.csv does not exist"),
        (["train", "-m", *DATA, "seed=1,2"], "a.csv does not exist"),
        (["train", "-m", *DATA, "pooling=mean,atention"], 'Did you mean "attention"?'),
        (["train", "-m", *DATA, "seed=1,2", "adapter.rank=2"], "adapter.rank does nothing"),
        (["train", "-m", *DATA, "seed=1,2", "dry_run=true"], "no score to rank"),
        (["train", "-m", *DATA, "hydra/sweeper=optina"], 'Did you mean "optuna"?'),
        (["train", "-m", *DATA, "hydra/sweeper=optuna", "hydra.sweeper.n_trails=2"], '"n_trials"?'),
        (["train", "-m", *DATA, "hydra.sweeper.n_trials=2"], "with hydra/sweeper=basic"),
        (["train", "-m", *DATA, "hydra.sweep.dir=a"], "`out` is"),
        (["train", "-m", *DATA, "hydra.run.dir=a"], "`out` is"),
        (["rescore", "-m", "infer.max_length=8,9"], "run is not set"),
        (["blend", "-m", "runs=a"], "unrecognized arguments: -m"),
        *[([name], "") for name in COMMANDS],
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(arguments) == 1
    shown = capsys.readouterr().err
    assert shown.startswith("Error: ") and message in shown and shown.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_list_without_brackets_gets_a_hint(tmp_path, capsys):
    tiny.table(4).to_csv(tmp_path / "a.csv", index=False)
    assert cli.main(["train", f"data.train={tmp_path}/a.csv", "data.text=text", "data.targets=score,size"]) == 1
    assert "[score,size]" in capsys.readouterr().err


def test_a_short_column_name_is_offered_every_column_that_holds_it(tmp_path, capsys):
    tiny.table(4).rename(columns={"id": "text_id", "text": "full_text"}).to_csv(tmp_path / "a.csv", index=False)
    assert cli.main(["train", *DATA[1:], f"data.train={tmp_path}/a.csv"]) == 1
    assert 'Did you mean "text_id" or "full_text"?' in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], ["blend"]])
def test_help_is_a_command_too(command, capsys):
    assert cli.main(["help", *command]) == 0
    assert capsys.readouterr().out.startswith(f"usage: finetune {command[0] if command else 'COMMAND'} ")


@pytest.mark.parametrize(("arguments", "frozen"), [("", "True"), ("[]", "False")])
def test_only_our_own_process_skips_the_last_collection(arguments, frozen):
    report = "import atexit, gc; atexit.register(lambda: print(gc.get_freeze_count() > 1000))"
    code = f"{report}; from finetune import cli; cli.main({arguments})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split()[-1] == frozen


def test_show_config(capsys):
    assert cli.main(["train", "--show-config", *DATA, "adapter=lora"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["adapter"]["kind"] == "lora"


def test_an_interruption_ends_quietly(monkeypatch, capsys):
    def interrupted(config):
        raise KeyboardInterrupt

    monkeypatch.setattr("finetune.ensemble.blend.blend", interrupted)
    assert cli.main(["blend", "runs=[a,b]"]) == 130
    assert "Interrupted" in capsys.readouterr().err


def test_awkward_names_from_end_to_end(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, out, names = (
        "~my data, [v=2] ${x} 评.csv",
        "1e5",
        {"text": "Text (en, de)", "score": "评分 [0-5]", "size": "007"},
    )
    tiny.table(12).rename(columns=names).to_csv(file, index=False)
    data = [f"data.train={file}", "data.text=Text (en, de)", "data.targets=[评分 [0-5],007]"]
    assert cli.main(["train", *data, f"model.backbone={backbone()}", "cv.folds=2", "train.epochs=1", f"out={out}"]) == 0
    assert cli.main(["predict", f"run={out}", f"input={file}", "output=~scores, é.csv"]) == 0
    assert list(pd.read_csv("~scores, é.csv")) == ["id", "评分 [0-5]", "007"]
    assert {each.name for each in tmp_path.iterdir()} == {file, out, "~scores, é.csv", ".finetune-outputs"}


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["train", "--help"], ["train", *DATA, "train.power=2"], ["train", "-m", *DATA, "seed=-1,-2"]],
)
def test_help_and_config_errors_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "finetune", *arguments]
    shown = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1]).stderr
    imported = {line.rpartition("|")[2].strip() for line in shown.splitlines()}
    assert "finetune.cli" in imported and "Traceback" not in shown
    assert not imported & {"torch", "transformers", "numpy", "pandas", "sklearn", "optuna"}


def test_a_path_that_the_system_refuses_gives_a_message(capsys):
    assert cli.main(["blend", f"runs={'x' * 300}"]) == 1
    assert "File name too long" in capsys.readouterr().err


def test_a_name_that_the_terminal_cannot_spell_is_escaped(tmp_path):
    rows = made.labelled(20)
    run = made.foreign(tmp_path / "Köln", rows, made.noisy(rows, 1, 0))
    command = [sys.executable, "-m", "finetune", "report", f"runs={run}", f"output={tmp_path / 'a.html'}"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert done.returncode == 0 and "K\\xf6ln" in done.stdout
