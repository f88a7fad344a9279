"""What a run's rows say about new ones. A run works it out when asked; an export, which has no rows, carries it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from finetune.errors import UserError
from finetune.runs.files import reading
from finetune.runs.inheritance import held_out_predictions
from finetune.runs.oof import places_of
from finetune.runs.run import Run
from finetune.trust.intervals import HeldOut, Intervals, text_lengths
from finetune.trust.novelty import Novelty
from finetune.trust.seen import TrainingTexts

T = TypeVar("T")

FILES = {Intervals: "intervals.safetensors", Novelty: "novelty.safetensors", TrainingTexts: "trained-on.safetensors"}


class NoEvidence(UserError):
    """The run has nothing to work this out from."""


class Evidence:
    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def intervals(self) -> Intervals:
        lack = "the run that it came from had neither folds nor labelled test rows"
        return self._get(Intervals, "interval", lambda: Intervals.fit(self._run.task, self._held_out()), lack)

    @cached_property
    def novelty(self) -> Novelty:
        def fit() -> Novelty:
            if (found := Novelty.fit(run.rows, run.data, run.config["cv"].get("group"), run.task.compares)) is None:
                raise NoEvidence(f"novelty needs training texts that differ, and those of {run} are all alike.")
            return found

        run = self._run
        return self._get(Novelty, "novelty", fit, "its training texts were all alike")

    @cached_property
    def training_texts(self) -> TrainingTexts:
        return self._get(
            TrainingTexts, "Leaving out the rows that were trained on", lambda: TrainingTexts.of(self._run)
        )

    def save(self, folder: Path) -> None:
        """All that there is. None of it holds a text, an id or a label."""
        for get in (lambda: self.intervals, lambda: self.novelty, lambda: self.training_texts.anonymous()):
            with suppress(NoEvidence):
                arrays: dict[str, np.ndarray] = {}
                layout = json.dumps(_packed(found := get(), arrays))
                save_file(arrays, folder / FILES[type(found)], {"layout": layout})

    def _get(self, kind: type[T], use: str, compute: Callable[[], T], lack: str = "") -> T:
        if not self._run.exported:
            return compute()
        if not (file := self._run.records / FILES[kind]).exists():
            raise NoEvidence(
                f"{use} needs {FILES[kind]}, which {self._run} lacks. It was exported by an earlier release, or the "
                f"file was deleted{f', or {lack}' * bool(lack)}. Use the run, or export it again into a new folder."
            )
        with reading(file), safe_open(file, "numpy") as stored:
            return _unpacked(kind, json.loads(stored.metadata()["layout"]), stored.get_tensor)

    def _held_out(self) -> HeldOut:
        """The out-of-fold rows or, failing those, the labelled test rows."""
        run, task, data = self._run, self._run.task, self._run.data
        if (oof := held_out_predictions(run)) is not None:
            rows = run.rows.take(places_of(oof[data.id_column], run.rows, data.id_column, str(run)))
            found = HeldOut(
                task.labels(oof), task.predictions(oof), text_lengths(rows, data.text_columns), oof["fold"].to_numpy()
            )
            weighed = rows[data.weight].to_numpy() > 0 if data.weight in rows else True
            return found.take((found.folds >= 0) & weighed)
        test, submission = run.test_rows, run.unrounded_submission
        if test is None or submission is None or (truth := task.test_labels(test, run.rows)) is None:
            raise NoEvidence(
                f"interval needs errors on held-out rows, and {run} has neither folds nor labelled test rows. Make it "
                "with cv.folds of 2 or more, or with labelled rows in data.test."
            )
        found = HeldOut(
            truth, submission[task.outputs].to_numpy(float), text_lengths(test, data.text_columns), np.zeros(len(test))
        )
        return found.take(~self.training_texts.holds(test, data))


def _packed(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Nested records as JSON, with each array put in `arrays` and named in its place."""
    if is_dataclass(value):
        return {each.name: _packed(getattr(value, each.name), arrays) for each in fields(value)}
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return name
    return [_packed(each, arrays) for each in value] if isinstance(value, list) else value


def _unpacked(kind: Any, value: Any, array: Callable[[str], np.ndarray]) -> Any:
    if isinstance(value, dict):
        return kind(**{name: _unpacked(each, value[name], array) for name, each in get_type_hints(kind).items()})
    if isinstance(value, list):
        return [_unpacked(get_args(kind)[0], each, array) for each in value]
    return array(value) if kind is np.ndarray else value
