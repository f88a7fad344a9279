import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


def run(script, *arguments, cwd):
    environment = os.environ | {"PYTHON": sys.executable}
    command = [SCRIPTS / script, "--no-setup", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def test_gpu_check_times_us_and_the_trainer_on_the_same_tokens(tmp_path):
    done = run(
        "gpu-check", "--toy", "--parts=rows", "--rows=2,6", "--contenders=ours,stock,tuned-grouped", cwd=tmp_path
    )
    assert done.returncode == 0, done.stdout + done.stderr
    folder = tmp_path / "runs" / "gpu-check"
    assert (folder / "results.txt").read_text() == done.stdout
    training, prediction = json.loads((folder / "results.json").read_text())["cases"]
    for case, peer in [(training, "stock"), (prediction, "tuned-grouped")]:
        ours, theirs = case["contenders"]["ours"], case["contenders"][peer]
        assert ours["tokens"] == theirs["tokens"] > 0
        assert len(ours["seconds"]) == len(theirs["seconds"]) == 3
        assert case["ratios"][peer]["speed"] == pytest.approx(sorted(theirs["seconds"])[1] / sorted(ours["seconds"])[1])
    assert prediction["contenders"]["ours"]["tokens"] == 2 * 8 * 48


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.batchsize=4"], "batch_size"),
        (["--contenders", "stok"], 'Did you mean "stock"?'),
        (["--shape", "minilm", "data.train=a.csv", "data.text=a", "data.targets=b"], "Add --tokenizer"),
    ],
)
def test_a_mistake_gives_one_message(tmp_path, arguments, message):
    done = run("bench", *arguments, cwd=tmp_path)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())
