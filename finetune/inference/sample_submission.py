"""Following a sample submission's columns and row order."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.errors import UserError, suggest
from finetune.tables.header import Wanted, plain_name
from finetune.tables.rows import load_rows
from finetune.tables.sources import read_pieces, source_name


class Sample:
    """Its ids and their predictions are held in memory, and no texts."""

    def __init__(self, source: Any, data: Data, outputs: Sequence[str]) -> None:
        self.name = source_name(source)
        wanted = Wanted((), [data.id_column, *outputs], encoding=data.encoding)
        if (piece := next(read_pieces(source, wanted, 1), None)) is None:
            raise UserError(f"{self.name} has no rows of data.")
        self.header = [name for name in piece.header if name.strip()]
        self.id_column, self.targets = _roles(self.name, self.header, data.id_column, outputs)
        ids = load_rows(source, Data(id=self.id_column, encoding=data.encoding), labels="none")[self.id_column]
        self.order, unique = pd.factorize(ids)
        self.ids = pd.Index(unique)

    def check(self, ids: Iterable[Any], table: str) -> int:
        """Refuse an input that lacks an id of the sample's, or repeats one. Returns how many others it has."""
        counts, others = np.zeros(len(self.ids), int), 0
        for chunk in ids:
            places = self.ids.get_indexer(pd.Index(chunk))
            np.add.at(counts, places[places >= 0], 1)
            others += int((places < 0).sum())
        if len(lacking := self.ids[counts == 0]):
            raise UserError(
                f'{table} lacks {len(lacking):,} of the ids in {self.name}, such as "{lacking[0]}". '
                "Use the sample that belongs to this input, or name the input's id column with id."
            )
        if len(repeated := self.ids[counts > 1]):
            raise UserError(f'{table} has the id "{repeated[0]}" twice, so {self.name} cannot be filled. Keep one.')
        return others

    def wants(self, ids: Any) -> np.ndarray:
        return np.asarray(self.ids.get_indexer(pd.Index(ids)) >= 0)

    def filled(self, frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
        """`frames` have each of the sample's ids once, in their first column."""
        found = pd.concat(frames, ignore_index=True)
        ids = self.ids.take(self.order)
        places = pd.Index(found.iloc[:, 0]).get_indexer(ids)
        columns = {name: found[output].array.take(places) for name, output in self.targets.items()}
        return pd.DataFrame({self.id_column: ids, **columns})[self.header]


def _roles(table: str, header: Sequence[str], own_id: str, outputs: Sequence[str]) -> tuple[str, dict[str, str]]:
    """The sample's id column, and which of `outputs` fills each of the others."""
    known = {plain_name(name): name for name in outputs} | {name: name for name in outputs}
    found = {name: known.get(name, known.get(plain_name(name))) for name in header}
    targets = {name: output for name, output in found.items() if output is not None}
    if not (others := [name for name in header if name not in targets]):
        raise UserError(f'{table} has no id column. Add one, such as "{own_id}".')
    id_column = next((name for name in others if plain_name(name) == plain_name(own_id)), others[0])
    others.remove(id_column)
    if len(outputs) == len(others) == 1 and not targets:  # Such as "prediction": it can only be one thing.
        return id_column, {others[0]: outputs[0]}
    if others or not targets:
        found_text = f'the column "{others[0]}", which the run does not predict' if others else "no column to fill"
        raise UserError(f"{table} has {found_text}. {suggest(others[0] if others else '', outputs)}")
    return id_column, targets
