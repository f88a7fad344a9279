"""Columns that hold names and not numbers: the classes of a target, and features that are categories.

Their names are taken from the training rows, and kept in the run's settings.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.errors import UserError, suggest
from finetune.tables.numeric import NotANumber

MOST_CLASSES = 1000
MOST_CATEGORIES = 200
"""Of one feature. Rarer ones, like those that training never saw, count as none of these."""


def with_categories(data: Data, read: Callable[[Data], pd.DataFrame]) -> tuple[Data, pd.DataFrame]:
    """The settings with their names filled in, and the rows. A feature with no number in it holds categories."""
    try:
        rows = read(data)
    except NotANumber as error:
        if error.column not in data.features or error.column in data.categories:
            raise
        data, rows = with_categories(replace(data, categories=data.categories | {error.column: []}), read)
        if pd.to_numeric(rows[error.column], errors="coerce").notna().any():
            hint = f"If it holds categories, say so: 'data.categories={{{error.column}:[]}}'."
            raise UserError(f"{error} {hint}") from None
        return data, rows
    categories = {name: given or _commonest(rows[name])[:MOST_CATEGORIES] for name, given in data.categories.items()}
    classes = None if data.classes is None else _classes(rows[data.targets[0]], data.classes)
    return replace(data, categories=categories, classes=classes), rows


def feature_values(rows: pd.DataFrame, data: Data) -> np.ndarray:
    """[rows, data.feature_count]: each numeric feature, and a 0/1 column for each category."""
    columns = []
    for name in data.features:
        if (names := data.categories.get(name)) is None:
            columns.append(rows[[name]].to_numpy(float))
        else:
            codes = pd.Index(names).get_indexer(pd.Index(rows[name]))
            columns.append(codes[:, None] == np.arange(len(names)))
    return np.hstack([np.zeros((len(rows), 0)), *columns])


def _commonest(column: pd.Series) -> list[str]:
    counts = column[column != ""].value_counts().sort_index()
    return list(counts.sort_values(ascending=False, kind="stable").index)


def _classes(column: pd.Series, given: list[str]) -> list[str]:
    found = _commonest(column)
    if unknown := [name for name in found if given and name not in given]:
        raise UserError(f'"{column.name}" holds "{unknown[0]}", which data.classes lacks. {suggest(unknown[0], given)}')
    if not 2 <= len(found) <= MOST_CLASSES:
        raise UserError(
            f'task=classes needs 2 to {MOST_CLASSES:,} different classes, and "{column.name}" holds {len(found):,}. '
            "Name another column in data.targets, or remove task=classes."
        )
    if given:
        return given
    spellings: dict[str, str] = {}
    for name in found:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise UserError(
                f'"{column.name}" holds both "{other}" and "{name}". Spell the class one way or, if they are two, list '
                "all the classes in data.classes."
            )
    numbers = pd.to_numeric(pd.Series(found), errors="coerce")
    return sorted(found, key=float) if numbers.notna().all() else sorted(found)
