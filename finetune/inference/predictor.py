"""What every kind of run offers for prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data, Quoting, listed
from finetune.config.probes import Span
from finetune.config.training import Fast
from finetune.errors import UserError
from finetune.inference.residents import Residents
from finetune.runs.run import Run
from finetune.tables.sources import EncodedFile

Pending = Callable[[], np.ndarray]
"""Rows that have been tokenised. Calling it runs the models, and gives `[rows, outputs]`."""


@dataclass(frozen=True)
class PredictOptions:
    # Lets the run import a pooling class from outside finetune.
    trust_code: bool = False
    fast: Fast = "auto"
    # Keeps the models loaded between calls, as far as they fit. Otherwise one is held at a time.
    resident: bool = True
    # Many short calls are expected, which repay capturing CUDA graphs.
    serving: bool = False

    @cached_property
    def residents(self) -> Residents:
        return Residents(several=self.resident)


class Predictor(ABC):
    # The numeric and the text input columns that it needs beyond those of `run.data`.
    numeric: Sequence[str] = ()
    extra: Sequence[str] = ()
    # The spans that those columns place, each with `within` set.
    spans: Sequence[Span] = ()

    @abstractmethod
    def prepare(self, rows: pd.DataFrame, models: Sequence[str] | None = None) -> Pending:
        """The mean of `models`, by default those that predict new text. Another thread may be scoring earlier rows."""

    def predict(self, rows: pd.DataFrame, model: str | None = None) -> np.ndarray:
        """[rows, outputs] from one model, such as "fold-2", or else from the whole run."""
        return self.prepare(rows, [model] if model else None)()


def predictor_for(run: Run, options: PredictOptions) -> Predictor:
    run.require_weights()
    return run.traits.predictor(run, options)


def input_settings(
    run: Run,
    *,
    join: Any = None,
    encoding: str = "utf-8",
    columns: list[str] | None = None,
    quoting: Quoting = "auto",
) -> Data:
    """The run's columns, in a file that is described afresh: it need not be saved as the training file was."""
    data = run.data
    if join is not None and not data.join_on:
        raise UserError(f"join does nothing, because {run} was made without a second table. Remove it.")
    stored = listed(data.join)
    if join is None and stored and not any(path.endswith(" in memory>") for path in stored):
        run.require_second_tables()
        join = [EncodedFile(path, data.encoding, data.quoting) for path in stored]
    return replace(data, join=join, encoding=encoding, columns=columns, quoting=quoting)
