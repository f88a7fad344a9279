import errno
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from finetune.errors import UserError
from finetune.runs.files import atomic_file, atomic_folder, backbone_fingerprint, read_json, reading, write_json


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_file(path) as temporary:
        temporary.write_text("half")
        raise ZeroDivisionError
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_appears_only_when_whole_and_replaces_the_old_one(tmp_path):
    for name in ("first", "second"):
        with atomic_folder(tmp_path / "model") as folder:
            (folder / name).write_text("x")
            assert not (tmp_path / "model" / name).exists()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "second"]


def test_others_may_read_what_is_written(tmp_path):
    (tmp_path / "plain").mkdir()
    with atomic_folder(tmp_path / "atomic"):
        pass
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_killed_writers_leftovers_go_and_a_living_writers_stay(tmp_path):
    program = (
        "import os, sys; from finetune.runs.files import atomic_file\n"
        "with atomic_file(sys.argv[1]) as path: path.write_text('half'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "dead"]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("dead"))) == 1
    (empty := tmp_path / ".finetune-partial-killed-at-once").mkdir()
    os.utime(empty, (0, 0))
    with atomic_file(tmp_path / "slow") as temporary:
        temporary.write_text("whole")
        write_json(tmp_path / "quick", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["quick", "slow"]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)"),
    ],
)
def test_a_full_disk_is_a_message(tmp_path, error):
    with pytest.raises(UserError, match=r"disk is full.*model"), atomic_folder(tmp_path / "model"):
        raise error
    assert not list(tmp_path.iterdir())


def test_a_place_that_cannot_be_written_is_a_message(tmp_path):
    (tmp_path / "file").write_text("x")
    with pytest.raises(UserError, match="Cannot write"):
        write_json(tmp_path / "file" / "below.json", 1)
    with pytest.raises(UserError, match="is a folder"):
        write_json(tmp_path, 1)


def test_json_is_strict_and_damage_is_named(tmp_path):
    write_json(tmp_path / "a.json", {"score": np.float64("nan"), np.int64(2): np.array([0.1, np.inf])})
    assert read_json(tmp_path / "a.json") == {"score": None, "2": [0.1, None]}
    (tmp_path / "a.json").write_text('{"score"')
    with pytest.raises(UserError, match=r"Cannot read .*a\.json"):
        read_json(tmp_path / "a.json")


def test_a_backbones_fingerprint_follows_its_contents_and_not_its_place(tmp_path):
    for name, weights in (("a", b"1"), ("b", b"1"), ("c", b"2")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_bytes(weights)
    a, b, c = (backbone_fingerprint(str(tmp_path / name)) for name in "abc")
    assert a == b != c
    assert backbone_fingerprint("microsoft/deberta-v3-base") == "microsoft/deberta-v3-base"


def test_damaged_weights_are_named(tmp_path):
    (path := tmp_path / "head.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"Cannot read .*head\.safetensors"), reading(path):
        load_file(path)


def test_weights_can_be_read_by_whoever_can_read_the_other_files(tmp_path):
    before = os.umask(0o022)
    try:
        with atomic_folder(tmp_path / "model") as folder, atomic_file(tmp_path / "alone.safetensors") as file:
            for path in (folder / "head.safetensors", file):
                save_file({"weight": np.zeros(1)}, path)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.safetensors")] == [0o644, 0o644]
