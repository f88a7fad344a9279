"""The predictor for each kind of run."""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol

import numpy as np
import pandas as pd

from finetune.errors import UserError
from finetune.predict.options import PredictOptions
from finetune.runs.run import Run

_MODULES = {"train": "network", "rescore": "network", "probe": "probe", "blend": "ensemble", "stack": "ensemble"}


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
    if run.kind not in _MODULES:
        raise UserError(f'{run} is a "{run.kind}" run, which this version of finetune does not know. Upgrade it.')
    return import_module(f"finetune.predict.{_MODULES[run.kind]}").Predictor(run, options)
