"""A short list of strings, as a server sends them.

The table reader and pandas' own constructor together take a fifth as long as a small model's forward pass. This
builds the same two frames from their arrays, and leaves anything unusual to them.
"""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.internals import create_dataframe_from_blocks

from finetune.config.data import Data
from finetune.data.cells import MOST_CHARACTERS, pandas_strings

MOST_TEXTS = 64

_PLACES = np.array([[0], [1]])


class FewTexts:
    def __init__(self, column: str, targets: list[str]) -> None:
        self.column = column
        self._read, self._written = (pd.Index([Data().id_column, *names]) for names in ([column], targets))

    def rows(self, texts: list[Any]) -> pd.DataFrame | None:
        """What `load_rows` gives for these texts, or None where it has to check them."""
        if len(texts) > MOST_TEXTS or not all(type(text) is str and len(text) <= MOST_CHARACTERS for text in texts):
            return None
        try:
            return _frame(self._read, pandas_strings(pa.array(texts, pa.large_string())), _PLACES[1], len(texts))
        except UnicodeError:
            return None

    def result(self, predictions: np.ndarray) -> pd.DataFrame:
        """What `prediction_frame` gives for those rows."""
        values = np.array(predictions.T, float, order="C")
        return _frame(self._written, values, np.arange(1, len(values) + 1), len(predictions))


def _frame(columns: pd.Index, block: Any, places: np.ndarray, count: int) -> pd.DataFrame:
    ids, index = _numbering(count)
    return create_dataframe_from_blocks(
        [(pandas_strings(ids), _PLACES[0]), (block, places)], index.view(), columns.view()
    )


@cache
def _numbering(count: int) -> tuple[Any, pd.Index]:
    return pa.chunked_array([[str(row) for row in range(count)]], pa.large_string()), pd.RangeIndex(count)
