"""A stack's features: lengths, overlap between two texts, and the user's numeric columns."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.config.ensemble import Features, StackConfig
from finetune.console import say
from finetune.ensemble.members import Members, shared_inputs, training_rows
from finetune.errors import UserError
from finetune.runs.oof import first_other_text, looked_up
from finetune.tables.header import MissingColumn
from finetune.tables.rows import load_rows
from finetune.tables.sources import source_name

_WORD = re.compile(r"\w+")
_ORDERS = (1, 2, 3)


def feature_names(features: Features) -> list[str]:
    names = [f"log {unit} in {column}" for column in features.lengths or () for unit in ("words", "characters")]
    if features.overlap:
        names += ["length ratio", *(f"{order}-gram overlap" for order in _ORDERS)]
    return names + features.columns


def compute_features(rows: pd.DataFrame, features: Features) -> np.ndarray:
    """[rows, features], in the order of `feature_names`. An empty numeric cell is NaN."""
    blocks = []
    for column in features.lengths or ():
        counts = [(len(_WORD.findall(text)), len(text)) for text in map(_plain, rows[column].tolist())]
        blocks.append(np.log1p(np.reshape(counts, (-1, 2))))
    if features.overlap:
        source_grams = lru_cache(256)(_grams)  # Many rows share one source text.
        pairs = zip(*(rows[column].tolist() for column in features.overlap), strict=True)
        shares = [_overlap(_grams(text), source_grams(source)) for text, source in pairs]
        blocks.append(np.reshape(shares, (-1, 1 + len(_ORDERS))))
    blocks += [rows[[column]].astype(float).to_numpy() for column in features.columns]
    return np.hstack([np.zeros((len(rows), 0)), *blocks])


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def _grams(text: str) -> tuple[int, list[set[tuple[str, ...]]]]:
    """The number of words, and the distinct n-grams of each order."""
    words = _WORD.findall(_plain(text).casefold())
    return len(words), [set(zip(*(words[start:] for start in range(order)), strict=False)) for order in _ORDERS]


def _overlap(text: tuple[int, list[set]], source: tuple[int, list[set]]) -> list[float]:
    shares = [len(ours & theirs) / max(len(ours), 1) for ours, theirs in zip(text[1], source[1], strict=True)]
    return [text[0] / max(source[0], 1), *shares]


@dataclass
class OwnInputs:
    """What a stack reads beside its members' predictions."""

    data: Data
    rows: pd.DataFrame  # The training rows' columns.
    values: np.ndarray  # [rows, features]
    # Test rows -> those rows with its columns, and their features. None if the columns are not to be had.
    for_test: Callable[[pd.DataFrame], tuple[pd.DataFrame, np.ndarray] | None]


def own_inputs(config: StackConfig, members: Members) -> OwnInputs:
    features, tables, id_column = config.features, config.data, members.data.id_column
    names = [*features.text_columns, *features.columns]
    for name in names:
        if name in (*members.task.targets, "fold", id_column):
            raise UserError(f'"{name}" is a label, the fold or the id, so it cannot be a feature. Remove it.')
    data = Data(
        id=tables.id or members.data.id,
        text=features.text_columns,
        features=features.columns,
        encoding=tables.encoding,
        quoting=tables.quoting,
        columns=tables.columns,
        join=tables.join,
        join_on=tables.join_on,
    )

    read = shared_inputs(members, members.runs)
    if tables.train is not None and set(names) <= {*read.text, *read.features}:
        raise UserError("data.train does nothing here: the members hold every feature's column. Remove it.")

    def with_columns(rows: pd.DataFrame, source: Any) -> pd.DataFrame:
        """Columns that the members read stay as they have them. The rest come from the user's table."""
        wanted = [name for name in names if name not in rows or name not in (*read.text, *read.features)]
        if source is None or not wanted:
            return rows
        texts, numbers = ([name for name in each if name in wanted] for each in (data.text, data.features))
        table = load_rows(source, replace(data, text=texts, features=numbers), labels="none")
        if data.id is None:
            _check_numbered(rows, len(table), source, data, read.text)
        table = looked_up(table, data.id_column, pd.Index(rows[id_column]), source_name(source))
        return rows.assign(**{name: table[name] for name in wanted})

    def for_test(rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray] | None:
        rows = with_columns(rows, tables.test)
        if lacking := [name for name in names if name not in rows]:
            say(f'No submission.csv is written, because the test rows have no "{lacking[0]}". Give it in data.test.')
            return None
        return rows, compute_features(rows, features)

    rows = with_columns(training_rows(members, [*names, *read.text]), tables.train)
    for name in names:
        if name not in rows:
            raise UserError(f'No member read the column "{name}". Name a table that has it in data.train.')
        if (name in features.text_columns) == pd.api.types.is_numeric_dtype(rows[name]):
            kind = "numbers, not text" if name in features.text_columns else "text, not numbers"
            raise UserError(f'"{name}" holds {kind}. features.columns takes numbers; lengths and overlap take text.')
    return OwnInputs(data, rows[list(dict.fromkeys(names))], compute_features(rows, features), for_test)


def _check_numbered(rows: pd.DataFrame, count: int, source: Any, data: Data, texts: Sequence[str]) -> None:
    """Without ids, a table of `count` rows has to show by its length and its texts that it holds `rows`, in order."""
    start = f"The runs have no data.id, so {source_name(source)} is matched to them by row number, and"
    fix = "Give it the same rows in the same order, or make the runs with data.id."
    if count != len(rows):
        raise UserError(f"{start} it has {count:,} rows, not {len(rows):,}. {fix}")
    for name in texts:
        with suppress(MissingColumn):
            theirs = load_rows(source, replace(data, text=[name], features=[]), labels="none")
            if (row := first_other_text(rows, theirs, [name])) is not None:
                raise UserError(f'{start} its row {row} (from 0) has another "{name}". {fix}')
