"""Two real processes under accelerate, against one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from finetune import cli
from finetune.runs.run import Run
from tests import tiny

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {
    "ACCELERATE_USE_CPU": "true",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
}
CASES = {
    "steps": ["train.batch_size=5", "loss=mcrmse", "train.awp.rate=0.01", "train.awp.from_epoch=1"],
    "batch-of-one": ["train.batch_size=1", "train.evals_per_epoch=2", "train.keep=best"],
    "folds": ["train.parallel=folds"],
    "pearson": ["loss=pearson", "train.batch_size=5"],
    "grades": ["task=grades", "data.targets=grade", "loss=ordinal"],
    "classes": ["task=classes", "data.targets=level", "data.text=[text,other]", "data.swap=[text,other]"],
    "comparisons": ["task=comparisons", "data.targets=wins", "data.text=[text,other]"],
}
# One launch serves every case, since starting a process costs more than training does.
WORKER = """
import json, os, signal, sys, time
from finetune import cli
from finetune.training.engine import Engine
step = Engine.step
def disturbed(self, rows, index, *rest):
    if os.environ["RANK"] == "1" and index == 2:
        if "failing" in self.config.out:
            raise ValueError("the second process broke")
        if "stopped" in self.config.out:
            signal.raise_signal(signal.SIGTERM)
    # The first process has trained its two folds, and waits for this one.
    if os.environ["RANK"] == "1" and index == 2 and "late" in self.config.out:
        while not os.path.exists(f"{self.config.out}/fold-2"):
            time.sleep(0.05)
        time.sleep(0.5)
        signal.raise_signal(signal.SIGTERM)
    return step(self, rows, index, *rest)
Engine.step = disturbed
predict = Engine.predict
def signalled(self, *rest):
    if os.environ["RANK"] == "1" and "predicting" in self.config.out:
        signal.raise_signal(signal.SIGTERM)
    return predict(self, *rest)
Engine.predict = signalled
for arguments in json.loads(open(sys.argv[1]).read()):
    try:
        status = cli.main(arguments)
    except ValueError:
        status = 1
    with open(f"{sys.argv[1]}.{os.environ['RANK']}", "a") as file:
        print(status, file=file)
"""


def launcher(*options):
    return [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", *options]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def command(backbone, tmp_path):
    tiny.labelled(23, longest=40).to_csv(tmp_path / "train.csv", index=False)
    tiny.labelled(1, seed=1).to_csv(tmp_path / "test.csv", index=False)
    files = [f"data.{name}={tmp_path / name}.csv" for name in ("train", "test")]
    usual = ["data.text=text", "data.targets=[score,size]", "cv.folds=3", "train.epochs=1", "train.lr=1e-3"]
    return lambda out, *more: [
        "train",
        *files,
        *usual,
        f"model.backbone={backbone('deberta-v3')}",
        *more,
        f"out={tmp_path / out}",
    ]


def assert_same_as_one_process(command, folder, *overrides):
    assert cli.main(command(f"{folder.name}-alone", *overrides)) == 0
    shared, alone = Run(folder), Run(f"{folder}-alone")
    np.testing.assert_allclose(tiny.predictions(shared), tiny.predictions(alone), atol=1e-4)
    np.testing.assert_allclose(
        *(each.unrounded_submission[each.task.outputs[0]] for each in (shared, alone)), atol=1e-4
    )
    return shared.metrics["models"]


def test_two_processes_match_one_and_fail_or_stop_together(command, tmp_path):
    commands = [command(name, *overrides) for name, overrides in CASES.items()]
    commands += [
        command("failing"),
        command("failing-folds", "train.parallel=folds"),
        command("stopped", "train.batch_size=4"),
        command("late", "train.parallel=folds", "train.batch_size=4"),
        command("predicting"),
    ]
    (tmp_path / "commands").write_text(json.dumps(commands))
    (tmp_path / "worker.py").write_text(WORKER)
    launch = launcher("--main_process_port", free_port(), tmp_path / "worker.py", tmp_path / "commands")
    result = subprocess.run(launch, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    for rank in (0, 1):
        assert (tmp_path / f"commands.{rank}").read_text().split() == [*["0"] * len(CASES), "1", "1", *["130"] * 3]
    assert result.stderr.count("Process 1 failed: ValueError: the second process broke") == 2

    for name in CASES.keys() - {"folds"}:
        assert assert_same_as_one_process(command, tmp_path / name, *CASES[name])["fold-0"]["processes"] == 2
    models = assert_same_as_one_process(command, tmp_path / "folds")
    assert [each["rank"] for each in models.values()] == [0, 1, 0]
    assert (tmp_path / "late/checkpoints/fold-1.safetensors").exists()
    assert (tmp_path / "predicting/fold-0").exists()
    # What two processes began, one finishes.
    assert (tmp_path / "stopped/checkpoints/fold-0.safetensors").exists()
    assert cli.main(command("stopped", "train.batch_size=4")) == 0
    assert_same_as_one_process(command, tmp_path / "stopped", "train.batch_size=4")


def test_two_machines_with_no_shared_disk_match_one_process(command, tmp_path):
    meeting = [
        "--num_machines",
        "2",
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
        "--same_network",
    ]
    machines = [
        subprocess.Popen(
            launcher(*meeting, "--machine_rank", rank, "-m", "finetune", *command(f"machine-{rank}")), env=ENVIRONMENT
        )
        for rank in "01"
    ]
    assert [each.wait(300) for each in machines] == [0, 0]
    assert assert_same_as_one_process(command, tmp_path / "machine-0")["fold-2"]["processes"] == 2
