"""Check finetune on a GPU: the CUDA tests, the speed and memory targets, and LoRA and QLoRA smoke tests.

    scripts/gpu-check
    scripts/gpu-check --parts rows --rows 1,3 --contenders ours --profile

It needs no network and no pretrained weights. See docs/benchmarks.md.
"""

import argparse
import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks import tasks
from benchmarks.case import Case, Texts, make_case
from benchmarks.command import check_names, has_gpu, names, new_parser, run_command
from benchmarks.contenders import choose
from benchmarks.race import Heat, Race
from benchmarks.results import Results
from benchmarks.table import ROWS, Row, judge
from benchmarks.workers import TaskFailed
from finetune.errors import UserError

PARTS = ["tests", "rows", "smoke"]
ADAPTERS = {"lora": "peft", "qlora": "bitsandbytes"}
BACKGROUND_LIMIT = 300  # Seconds that the tests may go on for after the rows.


def parser() -> argparse.ArgumentParser:
    parser = new_parser("gpu-check", __doc__)
    add = parser.add_argument
    add("--parts", type=names, default=PARTS, metavar="A,B", help=f"of {', '.join(PARTS)} (default: all)")
    add("--rows", type=names, default=list(ROWS)[:6], metavar="1,2", help=f"of 1 to {len(ROWS)} (default: 1 to 6)")
    add("--pytest", type=shlex.split, default=[], metavar="ARGUMENTS", help="for the tests, as in --pytest='-n 4'")
    add("--toy", action="store_true", help="run everything at toy size on the CPU, to check this script")
    return parser


def gpu_check(options: argparse.Namespace, scratch: Path) -> bool:
    check_names("--parts", options.parts, PARTS)
    check_names("--rows", options.rows, list(ROWS))
    numbers = options.rows if "rows" in options.parts else []
    heats = [_heat(ROWS[number], options, scratch) for number in numbers]
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.toy:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not has_gpu():
        raise UserError("PyTorch finds no NVIDIA GPU here. `scripts/gpu-check --toy` runs at toy size on the CPU.")

    results = Results(options.out, sys.argv[1:])
    verdicts, passed = [], True
    with Race(results, not options.toy, options.limit or 150, options.profile) as race:
        # These run beside the rows, and are paused whenever something is timed.
        if "tests" in options.parts:
            race.worker("tests", preload=None).submit(tasks.cuda_tests, options.pytest, options.out / "tests.log")
        adapters = list(ADAPTERS) if "smoke" in options.parts else []
        for kind in adapters:
            if find_spec(ADAPTERS[kind]):
                race.worker(kind).submit(tasks.smoke_test, _smoke_case(kind, options.toy, scratch))

        for number, found in zip(numbers, race.run(heats, rehearse=True), strict=True):
            share = results.share_of_peak(found["ours"]) if "ours" in found else None
            passed &= "ours" not in found or found["ours"].speed > 0
            for measure, target in ROWS[number].targets.items():
                verdicts.append(f"Row {number}: {judge(measure, target, found, share)}")
                results.say(f"  {verdicts[-1]}")
            results.note("verdicts", verdicts)

        for name in [*(["tests"] if "tests" in options.parts else []), *adapters]:
            fine, text = _test_outcome(race) if name == "tests" else _smoke_outcome(race, name)
            passed &= fine
            verdicts.append(text)
            results.say(text)
            results.note("verdicts", verdicts)
    results.say("\nSummary" + " (toy size: the figures mean nothing)" * options.toy)
    results.say("\n".join(f"  {verdict}" for verdict in verdicts))
    results.finish()
    return passed


def _heat(row: Row, options: argparse.Namespace, scratch: Path) -> Heat:
    case = row.case(options.overrides, scratch, options.repeats, options.toy)
    contenders = choose(list(row.contenders))
    chosen = choose(options.contenders) if options.contenders else contenders
    return Heat(case, [contender for contender in contenders if contender in chosen], alone=case.shape == "qwen3-8b")


def _smoke_case(kind: str, toy: bool, scratch: Path) -> Case:
    """Two folds, so that the second starts from a reset adapter, with an evaluation between epochs."""
    overrides = [f"adapter={kind}", "cv.folds=2", "train.epochs=2", "train.evals_per_epoch=1", "fast=on"]
    overrides.append(f"train.max_length={32 if toy else 512}")
    return make_case("train", overrides, scratch, shape="toy-deberta" if toy else "deberta-v3-xsmall", texts=Texts(48))


def _test_outcome(race: Race) -> tuple[bool, str]:
    try:
        status = race.wait("tests", BACKGROUND_LIMIT)
    except TaskFailed as error:
        return False, f"CUDA tests: FAILED: pytest {error}"
    lines = (race.results.folder / "tests.log").read_text(errors="replace").splitlines()
    failures = "".join(f"\n    {line[:200]}" for line in lines if line.startswith(("FAILED ", "ERROR ")))
    return status == 0, f"CUDA tests: {'' if status == 0 else 'FAILED: '}{lines[-1] if lines else status}{failures}"


def _smoke_outcome(race: Race, kind: str) -> tuple[bool, str]:
    if not find_spec(ADAPTERS[kind]):
        return True, f"{kind} smoke test: skipped, since {ADAPTERS[kind]} is not installed"
    try:
        return True, f"{kind} smoke test: passed: {race.wait(kind, BACKGROUND_LIMIT)}"
    except TaskFailed as error:
        return False, f"{kind} smoke test: FAILED: {error}"


if __name__ == "__main__":
    sys.exit(run_command(gpu_check, parser()))
