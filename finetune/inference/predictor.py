"""What every kind of run offers for prediction, and reading new rows for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pandas as pd

from finetune.config.data import Data, listed
from finetune.config.training import Fast
from finetune.errors import UserError
from finetune.runs.run import Run
from finetune.tables.header import MissingColumn
from finetune.tables.rows import stream_rows
from finetune.tables.sources import EncodedFile

CHUNK_ROWS = 20_000
"""Enough to repay loading each model again, and few enough for members to find them in the token cache."""


@dataclass(frozen=True)
class PredictOptions:
    # Lets the run import a pooling class from outside finetune.
    trust_code: bool = False
    fast: Fast = "auto"
    # Keeps every model loaded between calls. Otherwise one is held at a time.
    resident: bool = True


class Predictor(Protocol):
    @property
    def numeric(self) -> Sequence[str]:
        """Numeric input columns that it needs beyond those of `run.data`."""

    @property
    def extra(self) -> Sequence[str]:
        """Text input columns that it needs beyond those of `run.data`."""

    def predict(self, rows: pd.DataFrame, model: str | None = None) -> np.ndarray:
        """[rows, targets] from one model, such as "fold-2", or else the mean over `run.predicting_models`."""


def predictor_for(run: Run, options: PredictOptions) -> Predictor:
    run.require_weights()
    return run.traits.predictor(run, options)


def input_settings(run: Run, *, join: Any = None, encoding: str = "utf-8", columns: list[str] | None = None) -> Data:
    """The run's columns, in a file that is described afresh: it need not be saved as the training file was."""
    data = run.data
    if join is not None and not data.join_on:
        raise UserError(f"join does nothing, because {run} was made without a second table. Remove it.")
    stored = listed(data.join)
    if join is None and stored and not any(path.endswith(" in memory>") for path in stored):
        run.require_second_tables()
        join = [EncodedFile(path, data.encoding) for path in stored]
    return replace(data, join=join, encoding=encoding, columns=columns)


def read_input(
    source: Any, data: Data, predictor: Predictor, *, id_required: bool = False
) -> tuple[Data, Iterator[pd.DataFrame]]:
    """Chunks of rows, and the settings that they were read with: rows that come without ids are numbered."""
    chunks = stream_rows(
        source, data, labels="none", extra=predictor.extra, numeric=predictor.numeric, chunk_rows=CHUNK_ROWS
    )
    try:
        return data, chain([next(chunks)], chunks)
    except MissingColumn as error:
        if error.column == data.id and not id_required:
            return read_input(source, replace(data, id=None), predictor)
        if error.column != data.id and data.join_on and data.join is None:
            raise UserError(
                f'{error} If it is in a second table, keyed by "{data.join_on}", name that in join.'
            ) from None
        raise
