"""Reading oof.csv and submission.csv, ours or another program's."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from finetune import metrics
from finetune.config.data import Data
from finetune.data.rows import load_rows
from finetune.data.table import column_names
from finetune.errors import UserError

_ID = re.compile(r"(^|[\W_])id$", re.IGNORECASE)
_LAYOUT = 'It needs an id column, "fold", and for each target the label and "pred_<target>".'


def prediction_columns(targets: Sequence[str]) -> list[str]:
    return [f"pred_{target}" for target in targets]


def predictions_of(oof: pd.DataFrame, targets: Sequence[str]) -> np.ndarray:
    return oof[prediction_columns(targets)].to_numpy(float)


def score_oof(oof: pd.DataFrame, targets: list[str], metric: str) -> dict[str, Any]:
    truth = oof[targets].to_numpy(float)
    return metrics.summarise(metric, truth, predictions_of(oof, targets), oof["fold"].to_numpy(), targets)


def foreign_columns(path: Path) -> tuple[str, list[str]]:
    """The id column and the targets of another program's oof.csv."""
    names = column_names(path)
    targets = [name for name in names if f"pred_{name}" in names]
    taken = {"fold", *targets, *prediction_columns(targets)}
    others = [name for name in names if name not in taken and not name.startswith("Unnamed: ")]
    if not targets or not others or "fold" not in names:
        raise UserError(f"{path} has the columns {', '.join(names)}. {_LAYOUT}")
    return next((name for name in others if _ID.search(name)), others[0]), targets


def read_oof(path: Path, data: Data) -> pd.DataFrame:
    numeric = ["fold", *data.targets, *prediction_columns(data.targets)]
    oof = load_rows(path, Data(id=data.id_column), labels="none", numeric=numeric)
    folds = oof["fold"].to_numpy()
    if (bad := ~(folds >= -1) | (folds != np.round(folds))).any():
        row = oof[data.id_column].iloc[bad.argmax()]
        raise UserError(f'{path}, id "{row}": "fold" must be a whole number, -1 or more. Correct it.')
    return oof.astype({"fold": int})


def read_submission(path: Path, data: Data) -> pd.DataFrame:
    # Another program may call the id one thing in oof.csv and another here.
    others = [name for name in column_names(path, data.targets) if name not in data.targets]
    id_column = others[0] if len(others) == 1 else data.id_column
    frame = load_rows(path, Data(id=id_column), labels="none", numeric=data.targets)
    return frame.rename(columns={id_column: data.id_column})
