"""What a run's rows say about new ones. A run works it out when asked; an export, which has no rows, carries it."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from finetune.errors import UserError
from finetune.runs.inheritance import held_out_predictions
from finetune.runs.oof import places_of
from finetune.runs.run import Run
from finetune.trust.intervals import HeldOut, Intervals, text_lengths
from finetune.trust.novelty import Novelty
from finetune.trust.packing import pack, unpack
from finetune.trust.seen import TrainingTexts

T = TypeVar("T", Intervals, Novelty, TrainingTexts)


class NoEvidence(UserError):
    """The run has nothing to work this out from."""


class Evidence:
    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def intervals(self) -> Intervals:
        lack = "the run had no held-out errors at its length"
        return self._get(Intervals, "interval", lambda: Intervals.fit(self._run.task, self.held_out()), lack)

    @cached_property
    def novelty(self) -> Novelty:
        return self._get(Novelty, "novelty", self._fit_novelty, "its training texts were all alike")

    @cached_property
    def training_texts(self) -> TrainingTexts:
        use = "Leaving out the rows that were trained on"
        return self._get(TrainingTexts, use, lambda: TrainingTexts.of(self._run))

    def save(self, folder: Path, *, intervals: bool = True) -> None:
        """All that there is. None of it holds a text, an id or a label."""
        with suppress(NoEvidence):
            pack(self.training_texts.anonymous(), folder)
        with suppress(NoEvidence):
            pack(self.novelty, folder)
        if intervals:
            with suppress(NoEvidence):
                pack(self.intervals, folder)

    def _get(self, kind: type[T], use: str, compute: Callable[[], T], lack: str = "") -> T:
        """`lack` is why an export may never have had it."""
        if not self._run.exported:
            return compute()
        if not (file := self._run.records / kind.FILE).exists():
            never = f", or {lack}" if lack else ""
            raise NoEvidence(
                f"{use} needs {kind.FILE}, which {self._run} lacks. It was exported by an earlier release, or the "
                f"file was deleted{never}. Use the run, or export it again into a new folder."
            )
        return unpack(kind, file)

    def _fit_novelty(self) -> Novelty:
        run, rows, group = self._run, self._run.rows, self._run.group
        if group and group not in rows and (oof := held_out_predictions(run)) is not None:
            # A refit does not keep the groups, but each of its inherited folds is made of whole ones.
            folds = oof.set_index(run.data.id_column)["fold"]
            rows = rows.assign(**{group: rows[run.data.id_column].map(folds).fillna(-1)})
        if (found := Novelty.fit(rows, run.data, group, run.task.compares)) is None:
            raise NoEvidence(f"novelty needs training texts that differ, and those of {run} are all alike.")
        return found

    def held_out(self) -> HeldOut:
        """The out-of-fold rows or, failing those, the labelled test rows."""
        run, task, data = self._run, self._run.task, self._run.data
        if (oof := held_out_predictions(run)) is not None:
            rows = run.rows.take(places_of(oof[data.id_column], run.rows, data.id_column, str(run)))
            lengths = text_lengths(rows, data.text_columns)
            found = HeldOut(task.labels(oof), task.predictions(oof), lengths, oof["fold"].to_numpy())
            weighed = rows[data.weight].to_numpy() > 0 if data.weight in rows else True
            return found.take((found.folds >= 0) & weighed)
        test, submission = run.test_rows, run.unrounded_submission
        if test is None or submission is None or (truth := task.test_labels(test, run.rows)) is None:
            raise NoEvidence(
                f"interval needs errors on held-out rows, and {run} has neither folds nor labelled test rows. Make it "
                "with cv.folds of 2 or more, or with labelled rows in data.test."
            )
        lengths = text_lengths(test, data.text_columns)
        found = HeldOut(truth, submission[task.outputs].to_numpy(float), lengths, np.zeros(len(test)))
        return found.take(~self.training_texts.holds(test, data))
