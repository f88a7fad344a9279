"""Running a sweep's trials, one call each, so that any launcher can spread them out."""

import gc
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from finetune.config.train import TrainConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.metrics import as_loss
from finetune.model.processes import Processes
from finetune.runs.files import digest, write_text
from finetune.runs.needs import needed_by
from finetune.runs.places import ENDED_EARLY, is_run, shown
from finetune.runs.run import Run
from finetune.sweep import records
from finetune.sweep.plan import Compose, Trial, plan_trial
from finetune.sweep.records import Record
from finetune.sweep.space import Point, Space
from finetune.sweep.subject import describe_subject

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
        bar = on_main(lambda: records.pruning_bar(records.load(self.ledger))) if self.prune else []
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
        scores: list[float] = []

        def prune_if_weak(fold: int, score: float) -> None:
            scores.append(score)
            if len(scores) <= len(bar):
                mean, median = statistics.fmean(scores), bar[len(scores) - 1]
                if as_loss(config.metric, mean) > as_loss(config.metric, median):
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
        records.save(self.ledger, record)
        if isinstance(config, TrainConfig) and config.sweep.keep_best:
            self._drop_weights(config.sweep.keep_best)
        return record

    def _drop_weights(self, keep: int) -> None:
        """A trial that is outside the best few now can never come back in."""
        places: dict[str, int] = {}
        for record in records.ranking(records.load(self.ledger)):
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
