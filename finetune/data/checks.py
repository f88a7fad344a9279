"""Checks on a table as a whole: what would train without complaint and give a wrong result."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.data.cells import Piece, first, quoted
from finetune.errors import UserError

_TOTAL = re.compile(r"(grand |sub)?(totals?|totale|totaal|sum|summe|gesamt|average|mean|итого|合计|合計):?", re.I)


def check_repeats(values: "pd.Series[str]", pieces: Sequence[Piece], name: str, advice: str) -> None:
    if (again := first(values.duplicated())) is None:
        return
    starts = np.cumsum([0, *map(len, pieces)])

    def place(row: int) -> str:
        index = int(np.searchsorted(starts, row, side="right")) - 1
        return pieces[index].place(row - starts[index])

    value = values.iloc[again]
    earlier = place(first(values == value) or 0)
    raise UserError(f'{place(again)}: "{name}" is {quoted(value)}, which is repeated from {earlier}. {advice}')


def check_trainable(rows: pd.DataFrame, data: Data, table: str) -> None:
    for key, names in (("data.targets", data.targets), ("data.features", data.features)):
        for name in names:
            if rows[name].isna().all():
                raise UserError(f'{table}: "{name}" is empty in every row. Fill it in, or take it out of {key}.')
    if data.weight and not rows[data.weight].any():
        raise UserError(f'{table}: the weight "{data.weight}" is 0 in every row, so there is nothing to learn from.')


class TotalsRow:
    """Watches for a last row that sums the others up, which would otherwise be trained on as a huge label."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.sums: dict[str, np.ndarray] = {}
        self.last: tuple[Piece, dict[str, Any]] | None = None

    def add(self, piece: Piece, columns: dict[str, Any]) -> None:
        if piece.unit == "row":  # Only spreadsheets have one.
            for name, cells in columns.items():
                if isinstance(cells, np.ndarray):
                    self.sums[name] = self.sums.get(name, 0) + np.array([np.nansum(cells), (abs(cells) > 0).sum()])
            self.last = piece, {name: cells[-1] for name, cells in columns.items()}

    def check(self) -> None:
        if self.last is None:
            return
        piece, row = self.last
        words = {name: str(cell.as_py() or "").strip() for name, cell in row.items() if name not in self.sums}
        texts = [words[name] for name in self.texts if name in words]
        signs = [
            any(_TOTAL.fullmatch(word) for word in words.values()),
            bool(texts) and not any(texts),
            any(
                count > 3 and row[name] and np.isclose(total, 2 * row[name])
                for name, (total, count) in self.sums.items()
            ),
        ]
        if sum(signs) >= 2:
            raise UserError(f"{piece.place(-1)} looks like a row of totals, not a text to score. Delete it.")
