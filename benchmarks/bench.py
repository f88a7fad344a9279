"""Time finetune against the transformers Trainer and, on a GPU, the public kernel libraries.

    scripts/bench --shape deberta-v3-large train.batch_size=8 train.max_length=2048
    scripts/bench model=minilm data.train=train.csv data.text=full_text data.targets=cohesion
    scripts/bench --shape smollm2-135m --short --prefix 400 pooling=last
    scripts/bench --jobs bytes --rows 7,8

Without data.train it generates essays. See docs/benchmarks.md.
"""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import tasks
from benchmarks.case import Case, Job, Result, Texts, gives, make_case
from benchmarks.command import check_names, has_gpu, names, new_parser, positive, run_command
from benchmarks.contenders import choose
from benchmarks.race import Heat, Race
from benchmarks.results import Results, gibibytes
from benchmarks.shapes import SHAPES
from benchmarks.table import ROWS
from benchmarks.workers import TaskFailed
from finetune.errors import UserError

JOBS = ["train", "predict", "pooling", "run", "frozen-run", "bytes"]
_COUNTS = {
    "moved": "moved outside matrix products and attention kernels",
    "in_products": "read and written by those",
    "kept": "kept for the backward pass",
}


def parser() -> argparse.ArgumentParser:
    parser = new_parser("bench", __doc__)
    add = parser.add_argument
    add("--jobs", type=names, default=JOBS[:2], metavar="A,B", help=f"of {', '.join(JOBS)} (default: the first two)")
    add("--shape", help=f"a backbone with random weights: {', '.join(SHAPES)}")
    add("--tokenizer", help="the tokenizer that a shape reads data.train with")
    add("--steps", type=positive, help="batches in a repeat (default: 8 on a GPU, 2 on a CPU)")
    add("--texts", type=positive, help="how many essays to generate (default: 1800)")
    add("--full-length", action="store_true", help="generate texts of exactly the maximum length")
    add("--short", action="store_true", help="generate texts as long as sentence pairs")
    add("--prefix", type=positive, default=0, metavar="TOKENS", help="open every generated text with the same tokens")
    add("--rows", type=names, metavar="7,8", help="count the bytes of these rows of scripts/gpu-check")
    return parser


def bench(options: argparse.Namespace, scratch: Path) -> bool:
    check_names("--jobs", options.jobs, JOBS)
    if "bytes" in options.jobs or options.rows:
        return _count_bytes(options, scratch)
    case = _case(options, scratch)
    contenders = choose(options.contenders or [])
    gpu = has_gpu()
    case = replace(case, steps=options.steps or (8 if gpu else 2))
    default = ["tuned", "disentangled-flash", "flashdeberta"] if gpu else ["tuned"]
    contenders = contenders or choose(["ours", "plain"] if options.prefix else ["ours", "stock", *default])
    jobs: list[Job] = ["train", "predict"]
    heats = [Heat(replace(case, job=job), contenders) for job in jobs if job in options.jobs]
    if "pooling" in options.jobs and not ("train" in options.jobs and contenders[0].name == "ours"):
        heats.insert(0, Heat(case, choose(["ours"])))

    results = Results(options.out, sys.argv[1:])
    with Race(results, gpu, options.limit or (180 if gpu else 1800), options.profile) as race:
        ours = [found["ours"] for found in race.run(heats, rehearse=gpu) if "ours" in found]
        passed = all(result.speed for result in ours)
        try:
            if passed and "pooling" in options.jobs:
                _pooling(race, case, ours[0])
            _whole_runs(race, case, [job for job in JOBS[3:5] if job in options.jobs])
        except TaskFailed as error:
            results.say(f"Failed: {error}")
            passed = False
    results.finish()
    return passed


def _case(options: argparse.Namespace, scratch: Path) -> Case:
    overrides, shape = options.overrides, options.shape
    from_file, named = gives(overrides, "data.train"), gives(overrides, "model", "model.backbone")
    if shape and named:
        raise UserError("--shape and model.backbone both name a backbone. Remove one.")
    if not named:
        shape = shape or "deberta-v3-xsmall"
        check_names("--shape", [shape], list(SHAPES))
    if from_file and shape and not options.tokenizer:
        raise UserError(f"{shape} has no tokenizer for real text. Add --tokenizer, or set model.backbone instead.")
    if named and options.tokenizer:
        raise UserError("--tokenizer is for a --shape: model.backbone brings its own. Remove it.")
    if from_file and (options.texts or options.full_length or options.short or options.prefix):
        raise UserError(
            "--texts, --full-length, --short and --prefix are for generated texts. Remove them, or data.train."
        )
    if options.full_length and gives(overrides, "infer.max_length"):
        raise UserError("--full-length takes one length for all jobs. Set train.max_length alone.")
    texts = Texts(options.texts or 1800, options.full_length, options.short, options.prefix)
    case = make_case(
        "train", overrides, scratch, shape=shape, tokenizer=options.tokenizer, repeats=options.repeats, texts=texts
    )
    if options.prefix >= (length := min(case.max_length, case.config.infer_length)):
        raise UserError(f"--prefix {options.prefix} fills all {length} tokens of a text. Raise train.max_length.")
    return case


def _count_bytes(options: argparse.Namespace, scratch: Path) -> bool:
    if options.jobs != ["bytes"]:
        raise UserError("Bytes are counted apart from the timings, and --rows is only for that. Use --jobs bytes.")
    if options.rows and (options.shape or gives(options.overrides, "model", "model.backbone", "data.train")):
        raise UserError("--rows names the backbone and the texts. Remove it, or --shape, model and data.train.")
    check_names("--rows", options.rows or [], [number for number, row in ROWS.items() if row.job == "train"])
    cases = [ROWS[number].case(options.overrides, scratch, 1) for number in options.rows or ()]
    cases = cases or [_case(options, scratch)]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The counts must not depend on this machine.
    results, counts = Results(options.out, sys.argv[1:]), []
    with Race(results, gpu=False, limit=0) as race:
        for case in cases:
            results.say(f"\nbytes: {case.title}")
            race.worker("bytes").submit(tasks.count_bytes, case)
            try:
                count = race.wait("bytes")
            except TaskFailed as error:
                results.say(f"  failed: {error}")
                continue
            counts.append({"title": case.title} | count)
            results.note("bytes", counts)
            results.say(f"  {count['tokens']:,} tokens; {', '.join(count['paths'])}")
            for key, label in _COUNTS.items():
                results.say(f"  {gibibytes(count[key]):>8} GiB {label}")
            for name, size in list(count["operators"].items())[: 25 * options.profile]:
                results.say(f"    {gibibytes(size):>8} GiB  {name}")
    results.finish()
    return len(counts) == len(cases)


def _pooling(race: Race, case: Case, training: Result) -> None:
    race.worker("pooling").submit(tasks.pooling_costs, case)
    costs = race.wait("pooling")
    race.dismiss("pooling")
    step = training.tokens / training.speed / case.steps
    added = {choice: (cost - costs["pooling=mean"]) / step for choice, cost in costs.items()}
    race.results.note("pooling", {"step_seconds": step, "head_seconds": costs, "added_share": added})
    race.results.say(f"\npooling: each head alone, and what it adds to our {1e3 * step:,.1f} ms step beyond the mean")
    for choice, cost in costs.items():
        race.results.say(f"  {choice:66} {1e3 * cost:8.2f} ms {added[choice]:+7.2%}")


def _whole_runs(race: Race, case: Case, jobs: list[str]) -> None:
    results, config, seconds = race.results, case.config, []
    for job in jobs:
        race.worker(job, preload=None).submit(tasks.whole_run, case, job == "frozen-run")
        run = race.wait(job)
        race.dismiss(job)
        results.note(job, run)
        seconds.append(run["seconds"])
        results.say(
            f"\n{job}: {case.title}; {run['rows']:,} rows, {config.cv.folds} folds, {config.train.epochs} epochs, "
            f"{run['frozen_layers']} of {run['layers']} layers frozen\n"
            f"  {run['seconds']:.1f} s, {gibibytes(run['memory'])} GiB"
        )
    if len(seconds) == 2:
        results.say(f"  frozen is {seconds[0] / seconds[1]:.2f} x as fast")


if __name__ == "__main__":
    sys.exit(run_command(bench, parser()))
