"""What became of each trial. One small file each, so that trials on many machines never write the same one."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from finetune.metrics import as_loss
from finetune.runs.files import read_json, write_json
from finetune.sweep.space import Point

FINISHED_BEFORE_PRUNING = 2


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


def save(folder: Path, record: Record) -> None:
    write_json(folder / f"{record.name}.json", asdict(record))


def load(folder: Path) -> list[Record]:
    return [Record(**read_json(path)) for path in sorted(folder.glob("*.json"))]


def ranking(records: Iterable[Record]) -> list[Record]:
    """Finished trials from the best, then pruned ones, then failures. Scores of two metrics are never compared."""

    def place(record: Record) -> tuple[int, str, float]:
        loss = math.inf if record.score is None else as_loss(record.metric, record.score)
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
