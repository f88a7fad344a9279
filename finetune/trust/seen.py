"""Telling which rows of a new table a run was trained on, by hashes of their texts."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.runs.lineage import exported_samples, lineage
from finetune.runs.run import Run
from finetune.runs.splits import items_of
from finetune.tables.copies import Prints, text_keys

# A long text's sketch, which finds its near copies, takes 136 bytes.
_MOST_SKETCHED = 50_000


@dataclass(frozen=True)
class TrainingTexts:
    """Those of the run, and of every run that it learned from."""

    # For each table, the columns that its prints are of. With none named, they stand for the run's own.
    columns: list[list[str]]
    prints: list[Prints]
    # `text_keys` of rows whose tables are no longer there.
    keys: np.ndarray

    @classmethod
    def of(cls, run: Run) -> "TrainingTexts":
        columns, prints = [], []
        keys = np.unique(np.concatenate([run.fitted_keys(name) for name in run.predicting_models]))
        for each in lineage(run):
            rows = each.rows[~np.isnan(each.task.labels(each.rows)).all(1)]
            columns.append([] if each.task.compares else each.data.text_columns)
            prints.append(items_of(rows, each.data, each.task.compares))
            keys = np.setdiff1d(keys, text_keys(each.rows, each.data))
        samples = exported_samples(run)
        return cls(columns + [[] for _ in samples], prints + samples, keys)

    def anonymous(self) -> "TrainingTexts":
        """For an export: of bounded size a row, and with no trace of the rows' order, which may follow their labels."""

        def sorted_prints(each: Prints) -> Prints:
            sketched, first = (found[:_MOST_SKETCHED] for found in np.unique(each.sketched, return_index=True))
            return Prints(np.unique(each.cells, axis=0), sketched, each.sketches[first])

        return replace(self, prints=[sorted_prints(each) for each in self.prints])

    def holds(self, rows: pd.DataFrame, data: Data) -> np.ndarray:
        """[rows]: whether a row, or a copy of it, was trained on. For a comparison, one of its texts is enough."""
        seen = np.isin(text_keys(rows, data), self.keys) if len(self.keys) else np.zeros(len(rows), bool)
        for columns, theirs in zip(self.columns, self.prints, strict=True):
            if columns and set(columns) <= set(data.text_columns):
                views = [columns]
            else:
                views = [[name] for name in data.text_columns] if theirs.cells.shape[1] == 1 else [data.text_columns]
            for view in views:
                seen |= np.isin(*Prints.of(rows, view).copies_with(theirs))
        return seen
