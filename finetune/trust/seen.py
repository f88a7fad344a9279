"""Telling which rows of a new table a run was trained on, by hashes of their texts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.runs.files import RECORDS, is_run, read_json
from finetune.runs.lineage import SAMPLE, exported_backbones, lineage
from finetune.runs.run import Run
from finetune.runs.splits import items_of
from finetune.tables.copies import Prints, hash_cells, text_keys
from finetune.trust.packing import unpack

# A long text's sketch, which finds its near copies, takes 136 bytes.
_MOST_SKETCHED = 50_000


@dataclass(frozen=True)
class TrainingTexts:
    """Those of the run, and of every run that it learned from."""

    FILE = "trained-on.safetensors"

    # For each table, the columns that its prints are of, where that is known.
    columns: list[list[str]]
    prints: list[Prints]
    # `text_keys` of rows whose tables are no longer there.
    keys: np.ndarray
    # False if it started from an exported backbone of whose texts only a sample is known.
    whole: bool = True

    @classmethod
    def of(cls, run: Run) -> "TrainingTexts":
        columns, prints = [], []
        keys = np.unique(np.concatenate([run.fitted_keys(name) for name in run.predicting_models]))
        for each in lineage(run):
            rows = each.rows[~np.isnan(each.task.labels(each.rows)).all(1)]
            columns.append([] if each.task.compares else each.data.text_columns)
            prints.append(items_of(rows, each.data, each.task.compares))
            keys = np.setdiff1d(keys, text_keys(each.rows, each.data))
        found = [cls(columns, prints, keys), *map(cls._behind, exported_backbones(run))]
        return cls(
            [names for each in found for names in each.columns],
            [table for each in found for table in each.prints],
            np.concatenate([each.keys for each in found]),
            all(each.whole for each in found),
        )

    @classmethod
    def _behind(cls, backbone: Path) -> "TrainingTexts":
        """From the export that `backbone` is, or is a part of."""
        for folder in filter(is_run, [backbone / RECORDS, *backbone.resolve().parents[:4]]):
            if (folder / cls.FILE).exists():
                return unpack(cls, folder / cls.FILE)
        samples = [Prints.restore(each) for each in read_json(backbone / SAMPLE)]
        return cls([[] for _ in samples], samples, np.empty(0, np.uint64), whole=False)

    def anonymous(self) -> "TrainingTexts":
        """For an export: of bounded size a row, and with no trace of the rows' order, which may follow their labels."""

        def sorted_prints(each: Prints) -> Prints:
            sketched, first = (found[:_MOST_SKETCHED] for found in np.unique(each.sketched, return_index=True))
            return Prints(each.cells[np.argsort(each.keys)], sketched, each.sketches[first])

        return replace(self, prints=[sorted_prints(each) for each in self.prints])

    def holds(self, rows: pd.DataFrame, data: Data) -> np.ndarray:
        """[rows]: whether a row, or a copy of it, was trained on. For a comparison, one of its texts is enough."""
        seen, names = np.zeros(len(rows), bool), data.text_columns
        if len(self.keys):
            seen |= np.isin([text_keys(rows, data), *(hash_cells(rows[name]) for name in names)], self.keys).any(0)
        for columns, table in zip(self.columns, self.prints, strict=True):
            for ours, theirs in _to_compare(names, columns, table):
                seen |= Prints.of(rows, ours).found_in(theirs)
        return seen


def _to_compare(names: list[str], columns: list[str], table: Prints) -> Iterator[tuple[list[str], Prints]]:
    """Which of our columns, `names`, to look for in what of a `table` that was made of `columns`."""
    if columns and set(columns) <= set(names):
        yield columns, table
        return
    if len(names) == table.cells.shape[1] > 1:
        yield names, table
    # It read other columns, so any one of its texts counts, except those that many rows share, such as a prompt.
    variety = [len(np.unique(cells)) for cells in table.cells.T]
    for place in np.flatnonzero(2 * np.array(variety) >= max(variety)):
        own = np.isin(table.sketched, table.cells[:, place])
        texts = Prints(table.cells[:, [place]], table.sketched[own], table.sketches[own])
        yield from (([name], texts) for name in names)
