"""Running a sweep's trials, one call each, so that any launcher can spread them out.

What became of each is one small file, so that trials on many machines never write the same one.
"""

import gc
import json
import math
import statistics
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from finetune.config.deciding import deciding_settings
from finetune.config.parse import to_dict
from finetune.config.training import TrainConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.metrics import METRICS
from finetune.runs.dependents import needed_by
from finetune.runs.files import ENDED_EARLY, digest, is_run, read_json, shown, write_json, write_text
from finetune.runs.formats import as_in_format_1, is_format_1
from finetune.runs.identity import describe, flatten
from finetune.runs.run import Run
from finetune.runs.splits import Tables
from finetune.runtime.processes import Processes
from finetune.sweep.space import Choices, Compose, Point, Space, Trial, plan_trial

FINISHED_BEFORE_PRUNING = 2

# Outside a run's identity, where a fingerprint stands in for most of them, but scores depend on them.
_BY_NAME = ("model.backbone", "model.init_from", "pseudo.pool", "pseudo.teachers", "cv.only")


@dataclass
class Record:
    # The trial's folder inside the sweep's.
    name: str
    point: Point
    status: Literal["done", "pruned", "failed"]
    metric: str = ""
    # The CV score, over the folds that were trained. None where there is none, or it is undefined.
    score: float | None = None
    folds: list[float | None] = field(default_factory=list)
    seconds: float | None = None
    error: str | None = None
    traceback: str | None = None

    @property
    def ranked(self) -> bool:
        return self.status == "done" and self.score is not None


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / f"{record.name}.json", asdict(record))


def read_records(folder: Path) -> list[Record]:
    return [Record(**read_json(path)) for path in sorted(folder.glob("*.json"))]


def ranking(records: Iterable[Record]) -> list[Record]:
    """Finished trials from the best, then pruned ones, then failures. Scores of two metrics are never compared."""

    def place(record: Record) -> tuple[int, str, float]:
        loss = math.inf if record.score is None else METRICS[record.metric].as_loss(record.score)
        return ("done", "pruned", "failed").index(record.status), record.metric, loss

    return sorted(records, key=place)


def pruning_bar(records: Iterable[Record]) -> list[float]:
    """After each fold but the last, the finished trials' median of their mean score so far.

    Means over the same folds are compared, since one fold can be harder than another.
    """
    finished = [[score for score in each.folds if score is not None] for each in records if each.ranked]
    if len(finished) < FINISHED_BEFORE_PRUNING:
        return []
    counts = range(1, min(map(len, finished)))
    return [statistics.median(statistics.fmean(folds[:count]) for folds in finished) for count in counts]


T = TypeVar("T")

Launch = Callable[[Sequence[Point]], list[Record]]


class Pruned(Exception):
    """Raised between two folds to end a weak trial."""


@dataclass
class Sweep:
    # The words that start a single trial's command line.
    command: list[str]
    function: Callable[..., Any]
    compose: Compose
    # The arguments that every trial shares.
    fixed: list[str]
    space: Space
    folder: Path
    # Sweeps may share a folder, and so their finished trials. Each ranks and drops only its own.
    key: str
    # What the scores depend on, besides the swept values: the data, the other settings and the ranges.
    subject: dict[str, Any]
    prune: bool = False

    @property
    def ledger(self) -> Path:
        return self.folder / ".trials" / self.key

    def run(self, point: Point) -> Record:
        """Run one trial to its end and record it. Only an interruption gets out of here."""
        trial, _ = plan_trial(self.compose, self.fixed, point)
        say(f"\nTrial {trial.name}: {' '.join(f'{key}={value}' for key, value in trial.point.items())}")
        bar = on_main(lambda: pruning_bar(read_records(self.ledger))) if self.prune else []
        record = Record(trial.name, trial.point, "done")
        try:
            self._attempt(trial, bar)
        except Pruned:
            record.status = "pruned"
        except Exception as error:
            record.status, record.error = "failed", str(error)
            if not isinstance(error, UserError):
                record.error, record.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()
        if record.status != "done":
            _free_memory()  # Only now is the traceback gone, and with it the frames that hold the model.
        return on_main(lambda: self._close(record, trial.config))

    def _attempt(self, trial: Trial, bar: list[float]) -> None:
        if trial.error is not None:
            raise trial.error
        config = replace(trial.config, out=str(self.folder / trial.name))
        if any(
            map(is_format_1, self.folder.glob("*"))
        ):  # A sweep's trials are compared, and blended, on one set of folds.
            config = as_in_format_1(config)
        scores: list[float] = []

        def prune_if_weak(fold: int, score: float) -> None:
            scores.append(score)
            if len(scores) <= len(bar):
                mean, median = statistics.fmean(scores), bar[len(scores) - 1]
                if METRICS[config.metric].as_loss(mean) > METRICS[config.metric].as_loss(median):
                    raise Pruned

        if bar:
            self.function(config, prune_if_weak)
        else:
            self.function(config)

    def _close(self, record: Record, config: Any) -> Record:
        if record.status == "failed":
            say(f"The trial failed: {record.error}")
        else:
            found = Run(self.folder / record.name).metrics
            record.metric, record.score, record.seconds = found["metric"], found["cv"], found.get("seconds")
            record.folds = list(found["folds"].values())
            if found["complete"]:  # Folds that were all there already cannot be pruned.
                record.status = "done"
            elif record.status == "pruned":
                say(f"Pruned after {len(record.folds)} of its folds: it is behind the finished trials' median.")
        if record.status != "done" and is_run(path := self.folder / record.name):
            write_text(path / ENDED_EARLY, f"A sweep ended this trial early: {record.error or 'it was pruned.'}\n")
        write_record(self.ledger, record)
        if isinstance(config, TrainConfig) and config.sweep.keep_best:
            self._drop_weights(config.sweep.keep_best)
        return record

    def _drop_weights(self, keep: int) -> None:
        """A trial that is outside the best few now can never come back in."""
        places: dict[str, int] = {}
        for record in ranking(read_records(self.ledger)):
            path = self.folder / record.name
            if record.status == "failed" or not is_run(path):
                continue
            run = Run(path)
            # With cv.only, a trial's other folds are still to come. One with no weights left takes no place.
            if record.status == "done" and not run.complete:
                continue
            places[record.metric] = places.get(record.metric, 0) + (not run.weights_dropped)
            if record.ranked and places[record.metric] <= keep:
                continue
            if other := needed_by(run):
                say(f"Keeping the weights of {run}, which {other} needs.")
            else:
                run.drop_weights()


def open_sweep(
    command: list[str],
    function: Callable[..., Any],
    compose: Compose,
    fixed: list[str],
    space: Space,
    trials: Sequence[Trial],
    *,
    searching: bool,
) -> Sweep:
    """The sweep that these trials belong to. Nothing is written yet."""
    first = next(trial.config for trial in trials if trial.config is not None)
    subject = on_main(lambda: describe_subject(first, space))
    key = digest([searching, subject])[:8]
    folder = Path(first.out or f"runs/sweep-{key}").absolute()
    if is_run(folder) or folder.is_file():
        raise UserError(f"Under -m, `out` is the trials' parent folder, and {shown(folder)} is taken. Choose another.")
    return Sweep(command, function, compose, fixed, space, folder, "search" if searching else key, subject)


def on_main(function: Callable[[], T]) -> T:
    """Call `function` in a launch's first process only. Every process gets its result, or its error."""
    processes = Processes()
    with processes.together():
        result = function() if processes.is_main else None
    return processes.broadcast(result)  # type: ignore[return-value]


def _free_memory() -> None:
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def describe_subject(config: Any, space: Space) -> dict[str, Any]:
    """`config` is any trial's. Reading its table here also reports a fault in it once, and not in every trial."""
    settings = flatten(to_dict(config))
    facts = flatten(deciding_settings(config))
    if not hasattr(config, "data"):
        if config.run is None:
            raise UserError("run is not set. Name the finished run to score again: run=runs/base")
        source = Run(config.run)
        facts |= {"metric": source.metric, "run": source.fingerprint}
    elif any(key.startswith(("data.", "cv.")) for key in space):
        facts["data.train"] = settings["data.train"]
    else:
        # Folds only stand for the data here, and the first rules give the same ones in every release.
        tables = Tables(config.data, replace(config.cv, rules=1), config.metric)
        facts = describe(config, tables.rows, tables.test)
    facts |= {key: settings[key] for key in _BY_NAME if key in settings}
    ranges = {key: sorted(each.values) if isinstance(each, Choices) else repr(each) for key, each in space.items()}
    return json.loads(json.dumps(facts | ranges, sort_keys=True))
