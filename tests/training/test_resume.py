"""Exact resume. Set KILLS=20 for the long version of the last test."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from finetune.errors import UserError
from finetune.runs.run import Run
from finetune.training import checkpoint
from finetune.training.engine import Engine
from finetune.training.train import train
from tests import tiny

NOISY = ["model.dropout=0.1", "train.epochs=2", "train.token_budget=100"]
LORA = ["adapter=lora", "adapter.dropout=0.1", "train.ema=0.9"]
EVERYTHING = [
    "train.evals_per_epoch=2",
    "train.keep=best",
    "train.awp.rate=0.01",
    "loss=mcrmse",
    "train.precision=fp16",
]


def oof(config):
    return (Path(config.out) / "oof.csv").read_bytes()


@pytest.mark.parametrize(
    ("number", "overrides"),
    [(signal.SIGTERM, NOISY), (signal.SIGINT, NOISY + LORA), (signal.SIGTERM, NOISY + EVERYTHING)],
)
def test_a_signal_at_every_step_changes_nothing(settings, monkeypatch, number, overrides):
    calm, stopped = (settings(*overrides, family="deberta-v3") for _ in range(2))
    train(calm)
    step, taken = Engine.step, []

    def step_then_signal(*arguments):
        taken.append(arguments[2])
        signal.raise_signal(number)
        return step(*arguments)

    monkeypatch.setattr(Engine, "step", step_then_signal)
    for _ in range(12):
        with pytest.raises(KeyboardInterrupt):
            train(stopped)
    train(stopped)
    assert taken == [1, 2, 3, 4, 5, 6] * 2
    assert oof(stopped) == oof(calm)
    assert not (Path(stopped.out) / "checkpoints").exists()


def stop_after_a_step(config):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        step = Engine.step
        patch.setattr(Engine, "step", lambda *arguments: signal.raise_signal(signal.SIGTERM) or step(*arguments))
        train(config)
    return Run(config.out).checkpoint("fold-0")


@pytest.mark.parametrize(("before", "after"), [("bf16", "fp16"), ("fp16", "bf16")])
def test_the_loss_scale_follows_the_precision_of_the_card_that_resumes(settings, monkeypatch, before, after):
    config = settings()
    for precision in (before, after):
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
        path = stop_after_a_step(config)
    assert (load_file(path)["loss_scale"] > 1000) == (after == "fp16")


def test_a_resume_in_bf16_restores_the_half_precision_weights(settings):
    calm, stopped = (settings("train.precision=bf16", "train.lr=1e-2") for _ in range(2))
    for _ in range(2):
        assert stop_after_a_step(stopped).exists()
    for config in (calm, stopped):
        assert train(config).metrics["models"]["fold-0"]["fast_paths"] == ["half-precision weights"]
    assert oof(stopped) == oof(calm)


def test_a_stop_is_saved_though_the_reader_of_the_output_has_gone(settings, monkeypatch):
    def broken(*arguments, **options):
        raise BrokenPipeError

    monkeypatch.setattr("finetune.console.Progress.line", broken)
    assert stop_after_a_step(settings()).exists()


def test_a_damaged_checkpoint_is_named(settings):
    config = settings()
    path = stop_after_a_step(config)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"fold-0\.safetensors.*Delete it"):
        train(config)


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(settings, monkeypatch, capsys):
    calm, full = (settings(*NOISY, "checkpoint.every_steps=2") for _ in range(2))
    train(calm)
    save, saves = checkpoint.save_file, []

    def fill_up(tensors, path, record):
        saves.append(path)
        if len(saves) == 2:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tensors, path, record)

    monkeypatch.setattr(checkpoint, "save_file", fill_up)
    with pytest.raises(UserError, match="disk"):
        train(full)
    train(full)
    assert "resuming after step 2" in capsys.readouterr().out
    assert oof(full) == oof(calm)


# Imports once, then forks a fresh run of the command for each line that it reads.
SERVER = """
import gc, json, os, sys
import finetune.compose.arguments, finetune.training.loop, finetune.training.train
import peft, pyarrow.parquet, sklearn.model_selection, transformers.models.deberta_v2.modeling_deberta_v2
from finetune.cli import main
gc.freeze()  # Or each child's collection would copy every page of the parent.
for line in sys.stdin:
    if not (child := os.fork()):
        os.dup2(2, 1)
        os._exit(main(json.loads(line)))
    print(child, flush=True)
    print(os.waitpid(child, 0)[1], flush=True)
"""


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as process:
        yield process


@pytest.mark.parametrize("overrides", [[], LORA], ids=["dropout", "lora-ema"])
def test_being_killed_at_random_moments_changes_nothing(server, backbone, tmp_path, overrides):
    kills, chance = int(os.environ.get("KILLS", "4")), random.Random(0)
    tiny.table(20 * kills).to_csv(tmp_path / "train.csv", index=False)
    data = [f"data.train={tmp_path / 'train.csv'}", "data.text=text", "data.targets=score", "cv.folds=3"]
    arguments = [
        "train",
        *data,
        f"model.backbone={backbone('deberta-v3')}",
        "checkpoint.every_steps=1",
        *NOISY,
        *overrides,
    ]
    killed, mid_save = tmp_path / "killed", 0

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.0002)

    def saving():
        return any(killed.glob("checkpoints/.*"))

    def start(out):
        print(json.dumps([*arguments, f"out={out}"]), file=server.stdin, flush=True)
        return int(server.stdout.readline())

    for kill in range(kills):
        before, child = {path.stat().st_mtime_ns for path in killed.glob("checkpoints")}, start(killed)
        wait_for(lambda before=before: {path.stat().st_mtime_ns for path in killed.glob("checkpoints")} - before)
        time.sleep(chance.uniform(0, 0.12))
        if kill % 2:
            wait_for(saving)
        os.kill(child, signal.SIGKILL)
        assert int(server.stdout.readline()) == signal.SIGKILL
        mid_save += saving()
    for out in (killed, tmp_path / "calm"):
        start(out)
        assert int(server.stdout.readline()) == 0
    print(f"{kills} kills, {mid_save} during a save")
    assert (killed / "oof.csv").read_bytes() == (tmp_path / "calm/oof.csv").read_bytes()
    assert not list(killed.rglob(".finetune-partial-*/stage")) and not (killed / "checkpoints").exists()
