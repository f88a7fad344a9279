"""What became of a sweep's trials, and what follows from it: their ranking, pruning, and whose weights stay.

Each trial's record is one small file, so that trials on many machines never write the same one.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from finetune.console import say
from finetune.errors import UserError
from finetune.metrics import METRICS
from finetune.runs.dependents import note_needs, why_needed
from finetune.runs.files import is_run, read_json, write_json
from finetune.runs.formats import is_format_1
from finetune.runs.run import Run
from finetune.sweep.space import Point

FINISHED_BEFORE_PRUNING = 2


@dataclass
class Record:
    # The trial's folder inside the sweep's.
    name: str
    point: Point
    # A trial is busy while another process trains it. That is never stored.
    status: Literal["done", "pruned", "failed", "busy"]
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


def ranking(records: Iterable[Record]) -> list[Record]:
    """Finished trials from the best, then pruned ones, then failures. Scores of two metrics are never compared."""

    def place(record: Record) -> tuple[int, str, float]:
        loss = math.inf if record.score is None else METRICS[record.metric].as_loss(record.score)
        return ("done", "pruned", "failed").index(record.status), record.metric, loss

    return sorted(records, key=place)


def pruning_bar(records: Iterable[Record]) -> list[float]:
    """After each fold but the last, the finished trials' median of their mean score so far.

    Means over the same folds are compared, since one fold can be harder than another. The bar is NaN, which no trial
    is behind, from a fold on which no finished trial has a score.
    """
    finished = [[math.nan if score is None else score for score in each.folds] for each in records if each.ranked]
    if len(finished) < FINISHED_BEFORE_PRUNING:
        return []
    means = [[statistics.fmean(folds[:count]) for folds in finished] for count in range(1, min(map(len, finished)))]
    return [statistics.median([mean for mean in each if not math.isnan(mean)] or [math.nan]) for each in means]


@dataclass(frozen=True)
class Ledger:
    # The trials' parent folder.
    folder: Path
    # Sweeps may share a folder, and so their finished trials. Each ranks and drops only its own.
    key: str

    @property
    def _place(self) -> Path:
        return self.folder / ".trials" / self.key

    def file(self, name: str) -> Path:
        return self._place / f"{name}.json"

    def write(self, record: Record) -> None:
        write_json(self.file(record.name), asdict(record))

    def read(self) -> list[Record]:
        return [Record(**read_json(path)) for path in sorted(self._place.glob("*.json"))]

    def pruning_bar(self) -> list[float]:
        records = self.read()
        for record in records:
            # Format 1 cut a fold's grades at thresholds from the other folds, which a trial in training does not have.
            if record.ranked and is_format_1(path := self.folder / record.name):
                run = Run(path)
                record.folds = list(run.score_oof(run.require_oof())["folds"].values())
        return pruning_bar(records)

    def keep_best(self, keep: int) -> None:
        """Drop the other trials' weights. A trial that is outside the best few now can never come back in."""
        places = Counter[str]()
        weak = []
        for record in ranking(self.read()):
            path = self.folder / record.name
            if record.status == "failed" or not is_run(path):
                continue
            run = Run(path)
            # With cv.only, a trial's other folds are still to come. One with no weights left takes no place.
            if record.status == "done" and not run.complete:
                continue
            if not run.weights_dropped:
                places[record.metric] += 1
            if not record.ranked or places[record.metric] > keep:
                weak.append(run)
        if any(run.manifest["format"] == 1 and not run.weights_dropped for run in weak):
            self._note_neighbours()
        for run in weak:
            if not run.weights_dropped and (reason := why_needed(run)):
                say(f"Keeping the weights of {run}: {reason}")
            else:
                run.drop_weights()

    def _note_neighbours(self) -> None:
        """In format 1, probes and training runs left no notes. They are looked for where runs are usually kept."""
        for parent in {self.folder.parent, Path("runs").absolute()}:
            for manifest in (*parent.glob("*/run.json"), *parent.glob("*/*/run.json")):
                with suppress(UserError):
                    note_needs(Run(manifest.parent))
