"""How often intervals and sets hold their label: on all rows, and in each fifth by length and by prediction."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from finetune.reporting.rendering import Cell, Table, counted, heading, number
from finetune.reporting.scored import Scored, fifths, main_text
from finetune.tasks import Classes
from finetune.trust.intervals import Intervals

USUAL_LEVEL = 0.9
_PARTS = 5
_FIFTHS = ("{} fifth", "second fifth", "middle fifth", "fourth fifth", "{} fifth")


@dataclass(frozen=True)
class Coverage:
    level: float
    # For each `part`: its `rows`, the share of labels that is `covered`, and the mean `width`, or size of a set.
    frame: pd.DataFrame
    of_sets: bool

    @classmethod
    def on_new_rows(cls, scored: Scored, intervals: Intervals, level: float) -> "Coverage":
        return cls._of(scored, level, *intervals.outcomes(scored.task, level, scored.held_out, scored.thresholds))

    @classmethod
    def across_folds(cls, scored: Scored, level: float, required: bool) -> "Coverage | None":
        """Each fold's intervals come from the other folds' errors. None if those are too few, unless `required`."""
        held_out, found = scored.held_out, []
        numbers, parts = np.unique(held_out.folds, return_inverse=True)
        parts = (parts if len(numbers) > 1 else np.arange(len(parts))) % _PARTS
        for held in (parts == part for part in np.unique(parts)):
            intervals = Intervals.fit(scored.task, held_out.take(~held))
            if not (required or intervals.supports(level)):
                return None
            found.append(intervals.outcomes(scored.task, level, held_out.take(held), scored.thresholds))
        places = parts.argsort(kind="stable").argsort()
        return cls._of(scored, level, *(np.concatenate(each)[places] for each in zip(*found, strict=True)))

    @classmethod
    def _of(cls, scored: Scored, level: float, covered: np.ndarray, widths: np.ndarray) -> "Coverage":
        known, records = ~np.isnan(covered), []
        for name, cells in _parts(scored, covered.shape[1]):
            if (cells := cells & known).any():
                figures = {
                    "rows": int(cells.any(1).sum()),
                    "covered": covered[cells].mean(),
                    "width": widths[cells].mean(),
                }
                records.append({"part": name, **figures})
        return cls(level, pd.DataFrame(records), isinstance(scored.task, Classes))

    def __str__(self) -> str:
        covered, width = self.frame.iloc[0][["covered", "width"]]
        size = f"have {width:.2f} classes" if self.of_sets else f"are {number(width, like=width, fewer=1)} wide"
        kind = "sets" if self.of_sets else "intervals"
        return f"{100 * self.level:g}% {kind} hold {covered:.1%} of the labels, and {size} on average."

    def table(self) -> Table:
        def line(record: dict[Any, Any]) -> list[Cell]:
            # By two standard errors of its rows, since a row's labels are missed together.
            short = self.level - record["covered"] > 2 * np.sqrt(self.level * (1 - self.level) / record["rows"])
            covered = Cell(f"{record['covered']:.1%}", "number marked" if short else "number")
            width = Cell(number(record["width"], like=record["width"], fewer=1), "number")
            return [Cell(record["part"]), counted(record["rows"]), covered, width]

        header = heading([""], ["rows", "covered", "mean size" if self.of_sets else "mean width"])
        return Table(header, [line(record) for record in self.frame.to_dict("records")])


def _parts(scored: Scored, targets: int) -> Iterator[tuple[str, np.ndarray]]:
    """Names, and masks that fit [rows, targets]."""
    yield "all", np.ones(targets, bool)
    for place, name in enumerate(scored.task.targets if targets > 1 else ()):
        yield name, np.arange(targets) == place
    orders = {}
    if column := main_text(scored.rows, scored.data):
        orders["length", "shortest", "longest"] = scored.held_out.lengths[:, [scored.data.text_columns.index(column)]]
    if isinstance(scored.task, Classes):
        orders["confidence", "lowest", "highest"] = scored.predictions.max(1, keepdims=True)
    else:
        orders["prediction", "lowest", "highest"] = scored.predictions
    for (by, first, last), values in orders.items():
        found = np.apply_along_axis(fifths, 0, values)
        for place, name in enumerate(_FIFTHS):
            yield f"{by}: {name.format(last if place else first)}", found == place
