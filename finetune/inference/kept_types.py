"""One type for each kept column of a Parquet output, settled from all of its inputs before any row is scored."""

from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from finetune.errors import UserError
from finetune.inference.scoring import Chunk, Scoring
from finetune.tables.header import Wanted
from finetune.tables.sources import read_pieces, source_name

_ADVICE = "Give the column one type in every input, take it out of keep, or write CSV or JSON Lines."


class KeptTypes:
    def __init__(self, scoring: Scoring, sources: list[Any]) -> None:
        data = scoring.data
        names = [name for name in dict.fromkeys(scoring.config.keep) if name != data.id]
        # None is required, since a first record may lack any. The models' columns help to find a text file's header.
        columns = list(dict.fromkeys([*names, *scoring.input_columns]))
        wanted = Wanted((), columns, encoding=data.encoding, quoting=data.quoting, names=data.columns, inputs=columns)
        # Each column's type so far, and the input that it has it from.
        self._types: dict[str, tuple[pa.DataType, str]] = {}
        for source in sources if names else ():
            # A DataFrame's column of objects shows its type only as a whole.
            size = max(1, len(source)) if isinstance(source, pd.DataFrame) else 1
            if (piece := next(read_pieces(source, wanted, size), None)) is None:
                continue
            for name in names:
                if piece.unit != "position":  # The cells of a text file or a workbook are copied as text.
                    self._widen(name, pa.large_string(), source_name(source))
                elif name in piece.columns:
                    self._widen(name, piece.columns[name].type, source_name(source))

    def _widen(self, name: str, found: pa.DataType, table: str) -> None:
        known, origin = self._types.setdefault(name, (found, table))
        try:
            both = pa.unify_schemas([pa.schema({name: each}) for each in (known, found)], promote_options="permissive")
        except pa.ArrowException:
            raise UserError(
                f'keep: "{name}" holds {found} in {table} but {known} in {origin}, and a Parquet column has one type. '
                + _ADVICE
            ) from None
        if both.types[0] != known:
            self._types[name] = both.types[0], table

    def apply(self, chunk: Chunk) -> Chunk:
        copied = dict(chunk.copied)
        for name, (kind, origin) in self._types.items():
            cells = pa.array(copied[name])
            try:
                cells = pa.nulls(len(cells), kind) if cells.null_count == len(cells) else cells.cast(kind)
            except pa.ArrowException as error:
                raise UserError(
                    f'keep: "{name}" holds {kind} in {origin}, which would change a value of another input '
                    f"({error}). {_ADVICE}"
                ) from None
            copied[name] = pd.arrays.ArrowExtensionArray(cells)
        return replace(chunk, copied=copied)
