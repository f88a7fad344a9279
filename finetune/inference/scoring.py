"""From new rows to the output's columns. `finetune predict`, a loaded run and a `Scorer` all go through here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from finetune.config.data import Data
from finetune.config.outputs import PredictConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.inference.predictor import Predictor, input_settings
from finetune.metrics import Thresholds
from finetune.runs.run import Run
from finetune.tables.cells import frame_of
from finetune.tables.header import MissingColumn
from finetune.tables.rows import stream_pieces

CHUNK_ROWS = 20_000
"""Read at a time. It is enough to repay loading models again, where they do not all fit."""


@dataclass(frozen=True)
class Chunk:
    # The columns that the models read, under the names that they had in training.
    rows: pd.DataFrame
    # The id, and then the columns to keep.
    copied: dict[str, Any]
    # Whether the input has no ids, so that the rows were numbered.
    numbered: bool

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def ids(self) -> Any:
        return next(iter(self.copied.values()))

    def take(self, places: slice | np.ndarray) -> "Chunk":
        copied = {name: cells[places] for name, cells in self.copied.items()}
        return Chunk(self.rows.iloc[places].reset_index(drop=True), copied, self.numbered)


class Scoring:
    def __init__(self, run: Run, predictor: Predictor, config: PredictConfig) -> None:
        self.run, self.predictor, self.config = run, predictor, config
        self._compares = run.task.compares
        self.models = _models(run, config.models)
        self._thresholds = _thresholds(run, config)
        # Whether a run of comparisons is scoring single texts.
        self._alone, text = self._compares and len(config.text or ()) == 1, config.text
        if text and run.data.context and len(text) < 3:
            text = [run.data.context, *text]
        self._names = _renaming(run, text, self._alone)
        data = input_settings(
            run, join=config.join, encoding=config.encoding, columns=config.columns, quoting=config.quoting
        )
        self.data = replace(data, id=config.id or data.id)
        self.id_required = bool(config.id)
        if self._names:
            self._read_as_named()

    def _read_as_named(self) -> None:
        texts, features = list(self._names.values()), self._as_named(self.run.data.features)
        self.data = replace(self.data, text=texts, context=None, template={}, cut_order=[], features=features)

    def score_alone(self, lacking: str | None = None) -> bool:
        """Turn to single texts, if this is a run of comparisons whose input lacks one of its two columns."""
        data = self.run.data
        if not self._compares or self._names or self.config.sample or lacking not in (None, *data.text):
            return False
        texts = [name for name in data.text_columns if name != (lacking or data.text[1])]
        self._alone, self._names = True, _renaming(self.run, texts, alone=True)
        self._read_as_named()
        return True

    @property
    def input_columns(self) -> list[str]:
        """What the models read, as the input names it."""
        more = self._as_named([*self.predictor.numeric, *self.predictor.extra])
        return list(dict.fromkeys([*self.data.text_columns, *self.data.features, *more]))

    def read(self, source: Any) -> Iterator[Chunk]:
        try:
            return self._read(source, self.data)
        except MissingColumn as error:
            if error.column != self.data.id or self.id_required:
                raise
        return self._read(source, replace(self.data, id=None))

    def _read(self, source: Any, data: Data) -> Iterator[Chunk]:
        keep = [name for name in dict.fromkeys(self.config.keep) if name != data.id]
        extra, numeric = self._as_named(self.predictor.extra), self._as_named(self.predictor.numeric)
        pieces = stream_pieces(source, data, extra=extra, numeric=numeric, keep=keep, chunk_rows=CHUNK_ROWS)
        try:
            first = next(pieces)
        except MissingColumn as error:
            # Of many shards, one that lacks a column is a mistake.
            if not (self.config.output and self.config.into_folder) and self.score_alone(error.column):
                say(f'The input has no column "{error.column}", so each text gets a score by itself.')
                return self._read(source, replace(self.data, id=data.id))
            if error.column not in (data.id, *keep) and data.join_on and data.join is None:
                advice = f'If it is in a second table, keyed by "{data.join_on}", name that in join.'
            elif error.column in data.text_columns and not self._names:
                advice = "If the input calls it something else, name that in text."
            else:
                raise
            raise UserError(f"{error} {advice}") from None

        def chunk(piece: Any, rows: pd.DataFrame) -> Chunk:
            # A kept column called "id" stands in for the row numbers.
            copied = {data.id_column: rows[data.id_column].array} | {name: _kept(piece.columns[name]) for name in keep}
            renamed = {ours: rows[theirs] for ours, theirs in self._names.items()}
            rows = rows.drop(columns=self.run.data.text[1], errors="ignore") if self._alone else rows
            return Chunk(rows.assign(**renamed) if renamed else rows, copied, numbered=not data.id)

        return (chunk(*each) for each in chain([first], pieces))

    def split(self, chunk: Chunk, characters: int) -> Iterator[Chunk]:
        """In even parts of at most about that many characters."""
        texts = (chunk.rows[name] for name in self._names or self.run.data.text_columns)
        sizes = sum(each.str.len().fillna(0).to_numpy(int) for each in texts)
        ends = np.cumsum(sizes + np.ones(len(chunk), int))
        total = int(ends.max(initial=1))
        marks = np.linspace(0, total, -(-total // characters) + 1)[1:-1]
        edges = [0, *(edge for edge in np.unique(ends.searchsorted(marks)).tolist() if edge), len(chunk)]
        return (chunk.take(slice(start, stop)) for start, stop in pairwise(edges))

    def prepare(self, chunk: Chunk) -> Callable[[], pd.DataFrame]:
        """Tokenise now. Calling the result runs the models, and gives the output's rows."""
        pending = self.predictor.prepare(chunk.rows, self.models)

        def frame() -> pd.DataFrame:
            columns = self.columns(chunk.rows, pending())
            if clashes := [name for name in chunk.copied if name in columns]:
                raise UserError(
                    f'"{clashes[0]}" is a column of the predictions, so the input\'s cannot be copied beside it. '
                    "Take it out of keep, or rename it in the input."
                )
            return frame_of(chunk.copied | columns)

        return frame

    def columns(self, rows: pd.DataFrame, predictions: np.ndarray) -> dict[str, Any]:
        """What follows the id and the kept columns, for `predictions` of `rows`. There may be no rows."""
        return {"score": predictions[:, 0]} if self._alone else self.run.task.columns(predictions, self._thresholds)

    @property
    def output_columns(self) -> list[str]:
        rows = pd.DataFrame({name: pd.Series(dtype="str") for name in self.run.data.text_columns})
        return list(self.columns(rows, np.empty((0, len(self.run.task.outputs)))))

    def _as_named(self, columns: Any) -> list[str]:
        return [self._names.get(name, name) for name in columns]


def _kept(cells: Any) -> Any:
    # A chunk whose cells are all empty has no type of its own.
    return pd.arrays.ArrowExtensionArray(cells.cast(pa.large_string()) if pa.types.is_null(cells.type) else cells)


def _renaming(run: Run, text: list[str] | None, alone: bool) -> dict[str, str]:
    """The input's name for each of the run's text columns."""
    if text is None:
        return {}
    if len(text) != len(ours := run.data.text_columns[: -1 if alone else None]):
        raise UserError(
            f"text names {len(text)} of the input's columns, but {run} reads {len(ours)}: {', '.join(ours)}. "
            "Name one for each, in that order."
        )
    return dict(zip(ours, text, strict=True))


def _thresholds(run: Run, config: PredictConfig) -> list[Thresholds] | None:
    if config.raw and not run.task.gives_grades:
        raise UserError(f"raw=true does nothing: {run} is not a run of grades. Remove it.")
    if config.grades and run.task.gives_grades:
        raise UserError(f"grades=true does nothing: {run} gives grades already. Remove it.")
    return run.thresholds() if config.grades or (run.task.gives_grades and not config.raw) else None


def _models(run: Run, names: list[str] | None) -> list[str] | None:
    if names is None:
        return None
    folder = run.origin.path
    held = [name for name in run.model_names if (folder / name).is_dir()]
    for name in names or [""]:
        if name not in held:
            raise UserError(f'models: {run} has no model "{name}". Its models are {", ".join(held)}.')
    return list(dict.fromkeys(names))
