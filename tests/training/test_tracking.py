"""The real wandb client, offline."""

import json
import struct
import sys

import pytest

import finetune
from finetune.config.training import Tracking
from finetune.training.progress import Tracker, check_available
from tests import tiny

wandb = pytest.importorskip("wandb")

BLOCK = 32768


@pytest.fixture(autouse=True, scope="module")
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        wandb.teardown()  # The client keeps the environment that it first saw.
        yield
        wandb.teardown()


def read_records(path):
    """What `wandb sync` would send. The file is a LevelDB log: records cut into fragments that fit in blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, whole = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if BLOCK - position % BLOCK < 7:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        whole += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(whole)
            whole = b""


def values(items):
    return {each.key or "/".join(each.nested_key): json.loads(each.value_json) for each in items}


def read_runs(folder):
    runs = []
    for path in sorted(folder.rglob("*.wandb")):
        records = list(read_records(path))
        start = next(each.run for each in records if each.HasField("run"))
        history = [values(each.history.item) for each in records if each.HasField("history")]
        summary = values(item for each in records for item in each.summary.update)
        runs.append((start, history, summary))
    return sorted(runs, key=lambda run: run[0].display_name)


def train(backbone, out, *settings):
    frame = tiny.table(16).assign(text=lambda rows: "zebra quartz " + rows["text"])
    common = [f"model.backbone={backbone()}", "cv.folds=2", "train.epochs=2", "train.evals_per_epoch=1"]
    return finetune.train(frame, "text", "score", out=out, overrides=[*common, *settings])


def test_what_was_logged_reads_back(backbone, tmp_path):
    run = train(backbone, tmp_path, "tracking=wandb", "tracking.mode=offline", "tracking.project=essays")
    logged = read_runs(tmp_path)
    assert len(logged) == len({start.run_id for start, _, _ in logged}) == 2
    assert len({start.run_group for start, _, _ in logged} - {""}) == 1
    for fold, (start, history, summary) in enumerate(logged):
        curves = json.loads((tmp_path / f"fold-{fold}/curves.json").read_text())
        assert start.project == "essays" and values(start.config.update)["train"]["epochs"] == 2
        for part, name in [("train", "loss"), ("train", "tokens_per_second"), ("validation", "score")]:
            key = "validation_mcrmse" if name == "score" else name
            sent = [(row["step"], row[key]) for row in history if key in row]
            assert sent == [(point["step"], pytest.approx(point[name])) for point in curves[part]] != []
        assert summary["score"] == pytest.approx(run.metrics["folds"][str(fold)], abs=1e-6)
    files = [path for folder in tmp_path.rglob("wandb") for path in folder.rglob("*") if path.is_file()]
    assert not any(b"zebra" in path.read_bytes() for path in files)


def test_a_resumed_fold_carries_on_under_the_same_id(backbone, tmp_path, monkeypatch):
    def interrupt(self, values, step):
        if step > 1:
            raise KeyboardInterrupt

    settings = ["tracking=wandb", "cv.only=0", "checkpoint.every_steps=1"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Tracker, "log", interrupt)
        train(backbone, tmp_path, *settings)
    train(backbone, tmp_path, *settings)
    first, second = read_runs(tmp_path)
    assert first[0].run_id == second[0].run_id


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_a_failure_never_ends_training(broken, backbone, tmp_path, monkeypatch, capsys):
    def fail(*arguments, **keywords):
        raise RuntimeError("out of order")

    monkeypatch.setattr(broken, fail)
    assert train(backbone, tmp_path, "tracking=wandb", "cv.only=0").metrics["folds"]
    assert capsys.readouterr().out.count("out of order") == 1


def test_off_by_default(backbone, tmp_path):
    train(backbone, tmp_path, "cv.only=0")
    assert (tmp_path / "fold-0/curves.json").exists() and not list(tmp_path.rglob("wandb"))


def test_a_missing_client_is_reported_at_the_start(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(finetune.UserError, match="pip install wandb"):
        check_available(Tracking("wandb"))
