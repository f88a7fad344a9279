"""How a sweep ends: the ranked table, sweep.csv and the best trial's command."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import pandas as pd

from finetune.console import say, show_table
from finetune.errors import UserError
from finetune.runs.files import atomic_file, shown
from finetune.sweep.ledger import Record, ranking
from finetune.sweep.space import key_of, plan_trial
from finetune.sweep.trials import Sweep
from finetune.tables.writers import write_csv

# Arguments that are about the sweep, not about any one trial.
_SWEEP_ONLY = ("out", "sweep.keep_best")


def summarise(sweep: Sweep, records: Sequence[Record]) -> None:
    ranked = ranking({record.name: record for record in records}.values())
    keys = [key for key in sweep.space if key != "metric"]
    places = defaultdict[str, Iterator[int]](lambda: count(1))
    rows: list[dict[str, Any]] = [
        {
            "rank": str(next(places[record.metric])) if record.ranked else None,
            "run": record.name,
            "status": record.status,
            "metric": record.metric or None,
            "cv": record.score,
            **{key: record.point.get(key) for key in keys},
            "seconds": None if record.seconds is None else round(record.seconds),
            "error": record.error,
        }
        for record in ranked
    ]
    failed = [record for record in ranked if record.status == "failed"]
    if len(failed) == len(ranked):  # An earlier sweep's table in this folder is worth more than this one's.
        raise UserError(f"Every trial failed. The first said: {failed[0].error}")
    with atomic_file(sweep.folder / "sweep.csv") as temporary:
        write_csv(pd.DataFrame(rows).astype({"seconds": "Int64"}), temporary)
    columns = ["rank", "metric", "cv", *keys, "status", "seconds", "run"]
    show_table(columns, [[row[name] for name in columns] for row in rows])
    if any(record.status == "pruned" for record in ranked):
        say("A pruned trial's score covers its first folds only.")
    for record in failed:
        more = f" (traceback in {shown(sweep.ledger.file(record.name))})" if record.traceback else ""
        say(f"{record.name} failed{more}: {record.error}")
    say(f"In {shown(sweep.folder)}: sweep.csv, and a run for each trial.")
    if ranked[0].ranked and len({record.metric for record in ranked if record.ranked}) == 1:
        best, _ = plan_trial(sweep.compose, sweep.fixed, ranked[0].point)
        arguments = [each for each in best.arguments if key_of(each) not in _SWEEP_ONLY]
        say(f"The best is {shown(sweep.folder / ranked[0].name)}. Its settings:")
        say(f"  {shlex.join([*sweep.command, *arguments])}")
