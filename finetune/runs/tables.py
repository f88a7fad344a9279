"""Reading oof.csv and submission.csv, ours or another program's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from finetune import metrics
from finetune.config.data import Data
from finetune.errors import UserError
from finetune.runs.files import reading

_LAYOUT = 'It needs an id column, "fold", and for each target the label and "pred_<target>", separated by commas.'


def prediction_columns(targets: Sequence[str]) -> list[str]:
    return [f"pred_{target}" for target in targets]


def predictions_of(oof: pd.DataFrame, targets: Sequence[str]) -> np.ndarray:
    return oof[prediction_columns(targets)].to_numpy(float)


def score_oof(oof: pd.DataFrame, targets: list[str], metric: str) -> dict[str, Any]:
    truth = oof[targets].to_numpy(float)
    return metrics.summarise(metric, truth, predictions_of(oof, targets), oof["fold"].to_numpy(), targets)


def foreign_columns(path: Path) -> tuple[str, list[str]]:
    """The id column and the targets of another program's oof.csv."""
    names = _header(path)
    targets = [name for name in names if f"pred_{name}" in names]
    taken = {"fold", *targets, *prediction_columns(targets)}
    others = [name for name in names if name not in taken and not name.startswith("Unnamed: ")]
    if not targets or not others or "fold" not in names:
        raise UserError(f"{path} has the columns {', '.join(names)}. {_LAYOUT}")
    return "id" if "id" in others else others[0], targets


def read_oof(path: Path, data: Data) -> pd.DataFrame:
    oof = _read(path, data.id_column, ["fold", *data.targets, *prediction_columns(data.targets)])
    folds = oof["fold"].to_numpy()
    if (bad := ~(folds >= -1) | (folds != np.round(folds))).any():
        raise UserError(f'{path}, row {bad.argmax() + 2}: "fold" must be a whole number, -1 or more.')
    return oof.astype({"fold": int})


def read_submission(path: Path, data: Data) -> pd.DataFrame:
    names = _header(path)
    # Another program may call the id one thing in oof.csv and another here.
    others = [name for name in names if name not in data.targets]
    id_column = others[0] if len(others) == 1 else data.id_column
    return _read(path, id_column, data.targets).rename(columns={id_column: data.id_column})


def _header(path: Path) -> list[str]:
    with reading(path):
        return list(pd.read_csv(path, nrows=0).columns)


def _read(path: Path, id_column: str, numeric: list[str]) -> pd.DataFrame:
    empty = {name: ["", "nan", "NaN", "NA"] for name in numeric}
    frame = pd.read_csv(
        path, dtype={id_column: str}, keep_default_na=False, na_values=empty, float_precision="round_trip"
    )
    if missing := [name for name in (id_column, *numeric) if name not in frame]:
        raise UserError(f'{path} has no column "{missing[0]}". Its columns are {", ".join(frame.columns)}.')
    columns = {id_column: frame[id_column]}
    for name in numeric:
        values = pd.to_numeric(frame[name], errors="coerce").astype(float)
        if (bad := frame[name].notna().to_numpy() & ~np.isfinite(values.to_numpy())).any():
            found = frame[name].iloc[bad.argmax()]
            raise UserError(f'{path}, row {bad.argmax() + 2}: "{name}" is "{found}", not a finite number. Correct it.')
        columns[name] = values
    return pd.DataFrame(columns)
