"""A run that keeps its models in memory between calls."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from finetune.config.training import Fast
from finetune.errors import UserError, is_path
from finetune.inference.predictor import PredictOptions, Predictor, input_settings, predictor_for, read_input
from finetune.runs.results import prediction_frame
from finetune.runs.run import Run


class LoadedRun(Run):
    """Models are loaded by the first `predict`. With `resident=False`, they are loaded one at a time and not kept."""

    def __init__(
        self, path: "str | os.PathLike[str]", trust_code: bool = False, *, fast: Fast = "auto", resident: bool = True
    ) -> None:
        super().__init__(path)
        self.options = PredictOptions(trust_code, fast, resident)

    @cached_property
    def _predictor(self) -> Predictor:
        return predictor_for(self, self.options)

    @cached_property
    def _only_column(self) -> str:
        data, predictor = self.data, self._predictor
        columns = list(dict.fromkeys([*data.text_columns, *data.features, *predictor.numeric, *predictor.extra]))
        if len(columns) > 1:
            raise UserError(f"{self} reads several columns ({', '.join(columns)}). Pass a DataFrame that has them.")
        return columns[0]

    def predict(
        self, source: Any, *, join: Any = None, encoding: str = "utf-8", columns: list[str] | None = None
    ) -> pd.DataFrame:
        """The id column and one column per target, for a DataFrame, a list of strings, a path or a data set.

        A DataFrame's or a Series' index is kept, so the result can be assigned to it.
        """
        predictor = self._predictor
        data = input_settings(self, join=join, encoding=encoding, columns=columns)
        if isinstance(source, np.ndarray) and source.ndim != 1:
            raise UserError(f"An array of texts must have one dimension, not {source.ndim}. Or pass a DataFrame.")
        if _is_column(source):
            source = source if isinstance(source, pd.Series) else _values(source)
            source, data = pd.DataFrame({self._only_column: source}, copy=False), replace(data, id=None)
        elif isinstance(source, str) and not _may_be_a_table(source):
            raise UserError(f'"{source[:80]}" is not a file. To score one text, put it in a list: predict([text]).')
        data, chunks = read_input(source, data, predictor)
        frames = [prediction_frame(rows[data.id_column], predictor.predict(rows), self.task) for rows in chunks]
        result = frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)
        if isinstance(source, pd.DataFrame):
            result.index = source.index
        return result


def _is_column(source: Any) -> bool:
    tables = str | bytes | Mapping | pd.DataFrame | pa.Table
    return isinstance(source, Iterable) and not isinstance(source, tables) and not hasattr(source, "with_format")


def _values(column: Any) -> list[Any]:
    return column.to_pylist() if isinstance(column, pa.Array | pa.ChunkedArray) else list(column)


def _may_be_a_table(name: str) -> bool:
    return is_path(name) or (len(name) < 256 and bool(re.search(r"^hf://|^~|\.[a-zA-Z]{2,7}(#.*)?$", name)))
