"""The training and test rows of a blend or a stack, put together from its members' own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.ensemble.members import Members
from finetune.errors import UserError
from finetune.runs.matching import aligned, first_other_text
from finetune.runs.run import FOREIGN, Run


def shared_inputs(members: Members, runs: Sequence[Run], own: Data | None = None) -> Data:
    """The columns that `runs` read, after the ensemble's `own`."""
    each = [own or Data(), *(run.data for run in runs)]
    texts = _union(data.text_columns for data in each) or members.reference.data.text_columns
    joined = next((data for data in [*each, members.reference.data] if data.join_on and data.join), Data())
    # Where members joined different tables, none stands for all, and prediction asks for one.
    join = joined.join if all(data.join in (None, joined.join) for data in each) else None
    inputs = Data(text=texts, features=_union(data.features for data in each), join=join, join_on=joined.join_on)
    return replace(inputs, id=members.reference.data.id, targets=members.targets, encoding=joined.encoding)


def training_rows(members: Members, names: Iterable[str], runs: Sequence[Run] = ()) -> pd.DataFrame:
    """Ids, labels, folds and those of the columns `names` that a member has. `runs` are asked first."""
    reference = members.reference
    rows = reference.require_oof()[[reference.data.id_column, *members.targets, "fold"]]
    for run in (*runs, reference, *members.runs):
        if run.kind != FOREIGN and (wanted := [name for name in names if name not in rows]):
            theirs = aligned(run.rows, run.data.id_column, members.ids, f"{run}", f"{reference}")
            rows = rows.assign(**{name: theirs[name] for name in wanted if name in theirs})
    return rows


def submitted_rows(members: Members, runs: Sequence[Run], names: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """The test rows that `runs` share, with their predictions: [runs, rows, targets].

    Labels, and the columns `names`, come from any member that has the same test rows.
    """
    first = next((run for run in runs if run.kind != FOREIGN), runs[0])
    ids = pd.Index(_test_rows(first)[first.data.id_column])
    predictions = np.empty((len(runs), len(ids), len(members.targets)))
    for place, run in enumerate(runs):
        assert run.submission is not None
        name, other = f"The submission.csv of {run}", f"that of {first}"
        predictions[place] = aligned(run.submission, run.data.id_column, ids, name, other)[members.targets]
        _check_numbered_texts(run, first)
    if (empty := np.isnan(predictions).any(2)).any():
        place, row = np.argwhere(empty)[0]
        raise UserError(f'The submission.csv of {runs[place]} has no prediction for id "{ids[row]}". Fill it in.')
    rows = pd.DataFrame({members.reference.data.id_column: ids})
    for run in (*runs, *members.runs):
        wanted = [name for name in (*names, *members.targets) if name not in rows]
        if run.kind != FOREIGN and (theirs := run.test_rows) is not None and len(theirs) == len(ids):
            places = pd.Index(theirs[run.data.id_column]).get_indexer(ids)
            if (places >= 0).all() and (run in runs or run.data.id):
                rows = rows.assign(**{name: theirs[name].array.take(places) for name in wanted if name in theirs})
    return rows, predictions


def _test_rows(run: Run) -> pd.DataFrame:
    if (rows := run.test_rows) is None:
        raise UserError(f"{run} has a submission.csv but no test.parquet. Run its command again to restore it.")
    return rows


def _check_numbered_texts(run: Run, first: Run) -> None:
    if run is first or run.data.id or first.data.id:
        return
    if first_other_text(_test_rows(run), _test_rows(first), run.data.text_columns) is not None:
        raise UserError(f"{run} has other test texts than {first}. Make it again with the same data.test.")


def _union(lists: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))
