"""The rows that `finetune evaluate` scores: those of its input that have a label, and were not trained on."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.outputs import EvaluateConfig
from finetune.errors import UserError
from finetune.inference.scoring import Chunk, Scoring
from finetune.reporting.audit import columns_in_data, with_matched_columns, with_raters
from finetune.reporting.raters import rater_columns
from finetune.reporting.slices import slices_of
from finetune.tables.cells import first, quoted
from finetune.tables.header import MissingColumn
from finetune.tables.sources import source_name
from finetune.trust.evidence import Evidence, NoEvidence

_MOST_IDS_PRINTED = 5


class Holdout:
    """`chunk` has the rows under the run's names for their columns, and `notes` what a user should know of them."""

    def __init__(self, config: EvaluateConfig, scoring: Scoring, sources: list[Any]) -> None:
        self._config, self._run, self._name = config, scoring.run, source_name(sources)
        run, task = scoring.run, scoring.run.task
        targets = run.data.targets if config.targets is None else config.targets
        if config.targets is not None and len(targets) != len(task.targets):
            raise UserError(
                f"targets names {len(targets)} of the input's columns, but {run} predicts {len(task.targets)}: "
                f"{', '.join(task.targets)}. Name one for each, in that order."
            )
        rater_columns(task, config.raters)
        self._elsewhere = columns_in_data(config, scoring.data.id)
        self.group = config.group or run.group
        chunk, self._as_given = self._read(scoring, sources, targets)
        self._as_named = replace(scoring.data, id=None if chunk.numbered else scoring.data.id)
        self.data = replace(run.data, id=self._as_named.id)
        rows = chunk.rows.assign(**self._labels(targets))
        if (truth := task.test_labels(rows, rows)) is None:
            raise UserError(f'{self._name} has only a filler, such as -1, in "{targets[0]}". Fill in the labels.')
        self.chunk, self.truth, self.trained_on = replace(chunk, rows=rows), truth, list[str]()
        absent = [name for name, column in zip(task.outputs, truth.T, strict=True) if np.isnan(column).all()]
        self.notes = [
            *task.unseen_labels(rows),
            *(f'No row has a label for "{name}", so it is not scored.' for name in absent),
        ]
        if (empty := np.isnan(truth).all(1)).any():
            self.notes.append(f"Rows with no label are left out: {empty.sum():,}.")
            self._keep(~empty)

    def _read(self, scoring: Scoring, sources: list[Any], targets: list[str]) -> tuple[Chunk, pd.DataFrame]:
        config = self._config
        by, raters = ([name for name in each if name not in self._elsewhere] for each in (config.by, config.raters))
        scoring.data, numeric = with_raters(scoring.data, self._run.task, raters)
        try:
            return scoring.read_labelled(sources, targets, [*by, *raters, *filter(None, [self.group])], numeric)
        except MissingColumn as error:
            if error.column in (*by, *raters):
                raise UserError(f"{error} If it is in another table with the same ids, name that in data.") from None
            if error.column != self.group or config.group:
                raise
        self.group = None  # New rows need not say which of the run's groups they are in.
        return self._read(scoring, sources, targets)

    def _labels(self, targets: list[str]) -> dict[str, Any]:
        ours = self._run.task.targets
        if not targets:  # Comparisons that name no target are all won by their first text.
            return {ours[0]: 1.0}
        empty = [name for name in targets if name not in self._as_given or self._as_given[name].isna().all()]
        # A table may have labels for only some of the targets, but a name that the user has typed must be there.
        if empty and (self._config.targets or empty == targets):
            raise UserError(
                f'{self._name} has no labels in a column "{empty[0]}". If it calls them something else, name that in '
                "targets. To score rows that have no labels, use `finetune predict`."
            )
        return {name: self._as_given[theirs] for name, theirs in zip(ours, targets, strict=True)}

    def _keep(self, rows: np.ndarray) -> None:
        self.chunk, self.truth = self.chunk.take(rows), self.truth[rows]
        self._as_given = self._as_given[rows].reset_index(drop=True)

    def leave_out_seen(self, evidence: Evidence) -> None:
        try:
            seen = evidence.training_texts.holds(self.chunk.rows, self._run.data)
        except NoEvidence as error:
            return self.notes.append(f"Any row that the run was trained on is scored too, and flatters it. {error}")
        if not evidence.training_texts.whole:
            self.notes.append(
                "The run started from an exported backbone that has only a sample of its own training texts. Others "
                "of those are scored too, and flatter it."
            )
        self.trained_on = ids = [str(each) for each in self.chunk.ids[seen]]
        if seen.all():
            raise UserError(
                f"{self._run} was trained on all {len(ids):,} labelled rows of {self._name}, or on copies of their "
                "texts. Evaluate it on other rows. For these, its CV score is the honest one: see `finetune report`."
            )
        if ids:
            what = "one of their texts" if self._run.task.compares else "their texts, or on copies"
            named = ", ".join(map(quoted, ids[:_MOST_IDS_PRINTED])) + (", ..." if ids[_MOST_IDS_PRINTED:] else "")
            self.notes.append(
                f"Left out {len(ids):,} of {len(seen):,} rows, since the run was trained on {what}: {named}"
            )
            self._keep(~seen)
        self._note_known_groups()

    def _note_known_groups(self) -> None:
        run, group = self._run, self.group
        if group and group == run.group and not run.exported and group in run.rows:
            groups = pd.Index(self._as_given[group].unique())
            if known := int(groups.isin(run.rows[group]).sum()):
                self.notes.append(
                    f'{known:,} of these {len(groups):,} groups in "{group}" were also in training. The CV score is '
                    "for new groups, which are usually harder."
                )

    def checked_columns(self) -> pd.DataFrame:
        """Those of `by` and `raters`. What is wrong with the slices or the groups is found before the models run."""
        config, found = self._config, self._as_given
        if self.group and (row := first(found[self.group].isna() | (found[self.group] == ""))) is not None:
            raise UserError(
                f'{self._name}: "{self.group}" is empty for the id {quoted(str(self.chunk.ids[row]))}, and groups are '
                "resampled whole. Fill it in, or name another column in group."
            )
        if self._elsewhere:
            found = with_matched_columns(config, self._elsewhere, found, self._as_named, self._run.task)
        for name in config.by:
            slices_of(name, found[name])
        return found
