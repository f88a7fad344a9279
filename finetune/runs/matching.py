"""Telling whether two tables hold the same rows, and lining them up by id."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.data.cells import first
from finetune.data.rows import text_keys
from finetune.errors import UserError

_LABEL_TOLERANCE = 1e-3
"""As a share of a target's standard deviation: other programs round their labels."""


def aligned(frame: pd.DataFrame, id_column: str, ids: pd.Index, name: str, other: str) -> pd.DataFrame:
    """`frame`, which is called `name`, in the order of `ids`, which are those of `other`. They must be the same ids."""
    theirs = unique_ids(frame, id_column, name)
    if theirs.equals(ids):
        return frame
    places = theirs.get_indexer(ids)
    if len(theirs) != len(ids) or (places < 0).any():
        lacking, surplus = ids[places < 0], theirs.difference(ids)
        found, verb = (lacking, "lacks") if len(lacking) else (surplus, "adds")
        raise UserError(
            f'{name} has other ids than {other}: it {verb} {len(found):,}, such as "{found[0]}". '
            "Leave it out, or make it again from the same file with the same data.id."
        )
    return frame.take(places).reset_index(drop=True)


def looked_up(frame: pd.DataFrame, id_column: str, ids: pd.Index, name: str) -> pd.DataFrame:
    """The rows of `frame` that have `ids`, in their order. It may hold others too."""
    places = unique_ids(frame, id_column, name).get_indexer(ids)
    if len(lacking := ids[places < 0]):
        raise UserError(f'{name} lacks {len(lacking):,} of the runs\' ids, such as "{lacking[0]}". Add those rows.')
    return frame.take(places).reset_index(drop=True)


def unique_ids(frame: pd.DataFrame, id_column: str, name: str) -> pd.Index:
    if not (ids := pd.Index(frame[id_column])).is_unique:
        raise UserError(f'{name} has the id "{ids[ids.duplicated()][0]}" twice. Keep one row for each id.')
    return ids


def other_labels(theirs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """[rows, targets]: where two tables' labels differ by more than rounding."""
    tolerance = _LABEL_TOLERANCE * np.ma.masked_invalid(truth).std(0).filled(0)
    return ~np.isclose(theirs, truth, rtol=1e-7, atol=tolerance, equal_nan=True)


def first_other_text(ours: pd.DataFrame, theirs: pd.DataFrame, columns: Sequence[str]) -> int | None:
    """The first row at which two tables that are lined up differ, in those of `columns` that both have.

    Row numbers match even between different files, so without ids the texts have to show that rows are the same.
    """
    texts = Data(text=[name for name in columns if name in ours and name in theirs])
    return first(text_keys(ours, texts) != text_keys(theirs, texts)) if texts.text else None
