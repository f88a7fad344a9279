"""What a worker can be asked to do. The imports wait, so that the process that asks never loads a model's code."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.case import Case, Result
from benchmarks.contenders import Contender


def time_contender(contender: Contender, case: Case, floor: float, profiled: bool) -> Result:
    from benchmarks import trial

    return trial.time_contender(contender, case, floor, profiled)


def rehearse(entries: list[tuple[Contender, Case]]) -> None:
    from benchmarks import trial

    for contender, case in entries:
        trial.rehearse(contender, case)
        release_memory()


def release_memory() -> None:
    from benchmarks import stopwatch

    stopwatch.release_memory()


def machine(precision: str) -> dict[str, Any]:
    from benchmarks import flops

    return flops.machine(precision)


def pooling_costs(case: Case) -> dict[str, float]:
    from benchmarks import heads

    return heads.pooling_costs(case)


def count_bytes(case: Case) -> dict[str, Any]:
    from benchmarks import fake_card

    return fake_card.count_step(case)


def whole_run(case: Case, frozen: bool) -> dict[str, Any]:
    from benchmarks import whole_runs

    return whole_runs.whole_run(case, frozen)


def smoke_test(case: Case) -> str:
    from benchmarks import whole_runs

    return whole_runs.smoke_test(case)


def cuda_tests(arguments: list[str], log: Path) -> int:
    """Only files with such tests are collected: the others are slow to import, and may need more packages."""
    root = Path(__file__).parents[1]
    files = [str(file) for file in sorted(root.glob("tests/**/test_*.py")) if b"mark.cuda" in file.read_bytes()]
    options = ["-m", "cuda", "-q", "-rfEsP", "--tb=short", "--durations=5", "--continue-on-collection-errors"]
    with log.open("w") as stream:
        command = [sys.executable, "-u", "-m", "pytest", *options, *arguments, *files]
        return subprocess.run(command, cwd=root, stdout=stream, stderr=stream).returncode
