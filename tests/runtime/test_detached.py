"""`accelerate launch` with one process, which kills its descendants five seconds after SIGTERM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
# A command whose checkpoint takes until the launcher's child is dead.
SLOW_SAVE = """
import os, sys, time, psutil
from finetune import cli
from finetune.launcher import deferred_stop
child = os.getpid()
def run(words):
    with deferred_stop() as asked:
        print("training", flush=True)
        while not asked():
            time.sleep(0.01)
        while psutil.pid_exists(child):
            time.sleep(0.01)
        time.sleep(0.2)
        print("a warning", file=sys.stderr, flush=True)
        print("saved", flush=True)
cli._run = run
sys.exit(cli.main())
"""


def test_a_checkpoint_outlasts_the_launchers_patience(tmp_path):
    (script := tmp_path / "slow.py").write_text(SLOW_SAVE)
    command = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1", script, "train"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as launcher:
        assert launcher.stdout.readline() == "training\n"
        launcher.terminate()
        rest = launcher.communicate(timeout=120)[0]
    assert "saved\n" in rest and "The same command carries on" in rest


@pytest.mark.parametrize(
    ("work", "status", "message"),
    [
        ("None", 0, ""),
        ("cli.find_command('trian')", 1, "There is no command"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", 137, "was killed"),
        ("os.kill(child, 15) or time.sleep(60)", 143, ""),
    ],
)
def test_the_launcher_learns_how_the_work_ended(work, status, message):
    start = "import os, sys, time\nfrom finetune import cli\nchild = os.getpid()\n"
    script = f"{start}cli._run = lambda words: time.sleep(0.1) or {work}\nsys.exit(cli.main())"
    launched = ENVIRONMENT | {"ACCELERATE_DYNAMO_BACKEND": "NO"}
    done = subprocess.run([sys.executable, "-c", script, "train"], env=launched, capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr and bool(message) == bool(done.stderr)
