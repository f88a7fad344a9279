"""Sweeps in other processes, through each real launcher."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from finetune.commands import SHIPPED

ROOT = Path(__file__).parents[2]
SEARCH = ["hydra/sweeper=optuna", "train.lr=tag(log,interval(1e-5,1e-1))", "hydra.sweeper.n_trials=6"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.parametrize(
    "launcher", [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]]
)
def test_hydras_launchers(launcher, sweep, folds_trained):
    pytest.importorskip(f"hydra_plugins.hydra_{launcher[0].split('=')[1].split('_')[0]}_launcher")
    table = sweep(*launcher, "adapter=lora", "model.reinit_layers=0", "adapter.modules=query,nothing", out="a, é")
    assert list(table["status"]) == ["done", "failed"] and 'no linear layer "nothing"' in table["error"][1]
    assert not folds_trained  # Nothing was trained in this process.
    assert table["cv"][0] == pytest.approx(sweep("adapter=lora", "adapter.modules=choice(query)")["cv"][0], abs=1e-5)


def test_a_search_under_accelerate(shared, sweep):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["launch", "--config_file", str(SHIPPED / "accelerate/many-gpus.yaml"), "--main_process_port", str(port)]
    arguments = ["train", "-m", *shared, "train.epochs=1", *SEARCH, "out=two"]
    command = [sys.executable, "-m", "accelerate.commands.accelerate_cli", *launch, "-m", "finetune", *arguments]
    on_cpu = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=os.environ | on_cpu, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    two, one = pd.read_csv("two/sweep.csv"), sweep(*SEARCH)
    assert json.loads(Path("two", two["run"][0], "fold-0/summary.json").read_text())["processes"] == 2
    assert list(two["run"]) == list(one["run"]) and list(two["status"]) == list(one["status"])
    assert "pruned" in set(two["status"]) and list(two["cv"]) == pytest.approx(list(one["cv"]), abs=1e-3)
    assert done.stdout.count("The best is") == 1
