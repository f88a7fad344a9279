"""Running a sweep's trials, one call each, so that any launcher can spread them out."""

import json
import statistics
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from finetune.config.deciding import deciding_settings
from finetune.config.parse import to_dict
from finetune.config.training import TrainConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.launcher import interrupted_by_notice, later_trials
from finetune.metrics import METRICS
from finetune.runs.files import ENDED_EARLY, Busy, digest, is_run, shown, write_text
from finetune.runs.formats import as_in_format_1, is_format_1
from finetune.runs.identity import describe, flatten
from finetune.runs.run import Run
from finetune.runs.splits import Tables
from finetune.runtime.processes import free_memory, on_main
from finetune.sweep.ledger import Ledger, Record
from finetune.sweep.space import Choices, Compose, Point, Space, Trial, plan_trial

# Outside a run's identity, where a fingerprint stands in for most of them, but scores depend on them.
_BY_NAME = ("model.backbone", "model.init_from", "pseudo.pool", "pseudo.teachers", "cv.only")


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
    # Names its ledger.
    key: str
    # What the scores depend on, besides the swept values: the data, the other settings and the ranges.
    subject: dict[str, Any]
    prune: bool = False
    # Whether a trial that another process is training is waited for, or comes back as busy.
    waits: bool = True
    # Whether one process runs all the trials, so that each finds what the earlier ones compiled.
    in_turn: bool = False
    _to_train: Counter[str] = field(default_factory=Counter)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.folder, self.key)

    def expect(self, trials: Iterable[Trial]) -> None:
        """Say which trials are still to come. A search, which cannot know, gives some that are like them."""
        if self.in_turn:
            self._to_train = Counter(_layers_of(trial) for trial in trials if self._will_train(trial))

    def run(self, point: Point) -> Record:
        """Run one trial to its end and record it. Only an interruption gets out of here."""
        trial, _ = plan_trial(self.compose, self.fixed, point)
        say(f"\nTrial {trial.name}: {' '.join(f'{key}={value}' for key, value in trial.point.items())}")
        token = later_trials.set(on_main(lambda: self._count_off(trial)))
        try:
            with interrupted_by_notice():
                record = self._try(trial)
                while record.status == "busy" and self.waits:
                    record = self._try(trial)
        finally:
            later_trials.reset(token)
        return record if record.status == "busy" else on_main(lambda: self._close(record, trial.config))

    def _will_train(self, trial: Trial) -> bool:
        path = self.folder / trial.name
        try:
            return isinstance(trial.config, TrainConfig) and not (is_run(path) and Run(path).complete)
        except UserError:  # It will fail, and say why.
            return False

    def _count_off(self, trial: Trial) -> int:
        """How many trials with the same layers come after this one."""
        if not self._will_train(trial):
            return 0
        layers = _layers_of(trial)
        self._to_train -= Counter([layers])
        return self._to_train[layers]

    def _try(self, trial: Trial) -> Record:
        bar = on_main(self.ledger.pruning_bar) if self.prune else []
        record, busy = Record(trial.name, trial.point, "done"), None
        try:
            self._attempt(trial, bar)
        except Pruned:
            record.status = "pruned"
        except Busy as error:
            busy = error.with_traceback(None)
        except Exception as error:
            record.status, record.error = "failed", str(error)
            if not isinstance(error, UserError):
                record.error, record.traceback = f"{type(error).__name__}: {error}", traceback.format_exc()
        # Only now is a traceback gone, and with it the frames that hold the model. `train` frees its own otherwise.
        if record.status != "done" or not isinstance(trial.config, TrainConfig):
            free_memory()
        if on_main(lambda: self._step_aside(busy)):  # The first process takes the locks, so only it knows.
            record.status = "busy"
        return record

    def _step_aside(self, busy: Busy | None) -> bool:
        if busy:
            say(f"Another process is training it. {'Waiting for that.' if self.waits else 'Going on to the next.'}")
            if self.waits:
                busy.wait()
        return busy is not None

    def _attempt(self, trial: Trial, bar: list[float]) -> None:
        if trial.error is not None:
            raise trial.error
        config = replace(trial.config, out=str(self.folder / trial.name))
        # A sweep's trials are compared, and blended, on one set of folds.
        if any(map(is_format_1, self.folder.glob("*"))):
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
        self.ledger.write(record)
        if isinstance(config, TrainConfig) and config.sweep.keep_best:
            self.ledger.keep_best(config.sweep.keep_best)
        return record


def _layers_of(trial: Trial) -> str:
    """Equal for trials that can share compiled layers."""
    settings = to_dict(trial.config)
    model = {key: value for key, value in settings["model"].items() if key not in ("reinit_layers", "init_from")}
    return digest([model, settings["adapter"], settings["train"]["precision"], settings["fast"]])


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
        # The rows only stand for the data here, and the first rules give the same ones in every release.
        tables = Tables(as_in_format_1(config).data, config.cv, config.metric, config.task)
        facts = describe(config, tables.rows, tables.test)
    facts |= {key: settings[key] for key in _BY_NAME if key in settings}
    ranges = {key: sorted(each.values) if isinstance(each, Choices) else repr(each) for key, each in space.items()}
    return json.loads(json.dumps(facts | ranges, sort_keys=True))
