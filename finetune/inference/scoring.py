"""From new rows to the output's columns. `finetune predict`, a loaded run and a `Scorer` all go through here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from finetune.config.data import Data
from finetune.config.outputs import PredictConfig, level_conflicts
from finetune.config.rules import refuse_conflicts
from finetune.console import say
from finetune.errors import UserError
from finetune.inference.predictor import Predictor, input_settings
from finetune.metrics import Thresholds
from finetune.runs.run import Run
from finetune.tables.cells import frame_of
from finetune.tables.header import MissingColumn
from finetune.tables.rows import load_rows, stream_pieces
from finetune.trust.evidence import Evidence
from finetune.trust.intervals import text_lengths

T = TypeVar("T")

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
    def __init__(self, run: Run, predictor: Predictor, config: PredictConfig, evidence: Evidence) -> None:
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
        refuse_conflicts(level_conflicts(config.interval))
        # Both are worked out now, so that a run which lacks them is refused before a model has worked.
        self._intervals = None if config.interval is None else evidence.intervals
        self._novelty = evidence.novelty if config.novelty else None
        if self._intervals and config.interval:
            self._intervals.reach(config.interval)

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

    @property
    def text_names(self) -> dict[str, str]:
        """The input's name for each of the run's text columns that it has."""
        return self._names or {name: name for name in self.run.data.text_columns}

    @property
    def outputs(self) -> list[str]:
        """A name for each number that the predictor gives."""
        return ["score"] if self._alone else self.run.task.outputs

    def read(self, source: Any) -> Iterator[Chunk]:
        return self._with_any_ids(lambda data: self._read(source, data))

    def read_labelled(
        self, source: Any, targets: list[str], further: Sequence[str], numbers: Sequence[str]
    ) -> tuple[Chunk, pd.DataFrame]:
        """All rows at once, and again as the input names them, with any of `targets` that it has and with `further`.

        `numbers` are those of `further` that are numeric.
        """
        if self._alone:
            raise UserError(f"The labels of {self.run} are for pairs. Name both texts' columns in text.")

        def read(data: Data) -> tuple[Chunk, pd.DataFrame]:
            extra, numeric = self._as_named(self.predictor.extra), self._as_named(self.predictor.numeric)
            data = replace(data, targets=targets)
            try:
                rows = load_rows(
                    source, data, labels="optional", extra=[*extra, *further], numeric=[*numeric, *numbers]
                )
            except MissingColumn as error:
                if error.column in further:
                    raise
                raise self._with_advice(error, data) from None
            return self._chunk(rows, data, {}), rows

        return self._with_any_ids(read)

    def _with_any_ids(self, read: Callable[[Data], T]) -> T:
        try:
            return read(self.data)
        except MissingColumn as error:
            if error.column != self.data.id or self.id_required:
                raise
        return read(replace(self.data, id=None))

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
            if error.column in keep:
                raise
            raise self._with_advice(error, data) from None
        return (
            self._chunk(rows, data, {name: _kept(piece.columns[name]) for name in keep})
            for piece, rows in chain([first], pieces)
        )

    def _with_advice(self, error: MissingColumn, data: Data) -> UserError:
        if error.column != data.id and data.join_on and data.join is None:
            return UserError(f'{error} If it is in a second table, keyed by "{data.join_on}", name that in join.')
        if error.column in data.text_columns and not self._names:
            return UserError(f"{error} If the input calls it something else, name that in text.")
        return error

    def _chunk(self, rows: pd.DataFrame, data: Data, kept: dict[str, Any]) -> Chunk:
        # A kept column called "id" stands in for the row numbers.
        copied = {data.id_column: rows[data.id_column].array} | kept
        renamed = {ours: rows[theirs] for ours, theirs in self._names.items()}
        if self.predictor.spans and self.run.data.id_column not in rows:  # A bad span is named by its row's id.
            renamed[self.run.data.id_column] = rows[data.id_column]
        rows = rows.drop(columns=self.run.data.text[1], errors="ignore") if self._alone else rows
        return Chunk(rows.assign(**renamed) if renamed else rows, copied, numbered=not data.id)

    def split(self, chunk: Chunk, characters: int, times: np.ndarray | int = 1) -> Iterator[Chunk]:
        """In even parts of at most about that many characters, if each row is read so many `times`."""
        sizes = sum(chunk.rows[name].str.len().fillna(0).to_numpy(int) for name in self.text_names)
        ends = np.cumsum((sizes + np.ones(len(chunk), int)) * times)
        total = int(ends.max(initial=1))
        marks = np.linspace(0, total, -(-total // characters) + 1)[1:-1]
        edges = [0, *(edge for edge in np.unique(ends.searchsorted(marks)).tolist() if edge), len(chunk)]
        return (chunk.take(slice(start, stop)) for start, stop in pairwise(edges))

    def prepare(self, chunk: Chunk) -> Callable[[], pd.DataFrame]:
        """Tokenise and measure the texts now. Calling the result runs the models, and gives the output's rows."""
        pending, columns = self.predictor.prepare(chunk.rows, self.models), self._columns(chunk.rows)

        def frame() -> pd.DataFrame:
            found = columns(pending())
            refuse_clashes(chunk.copied, found)
            return frame_of(chunk.copied | found)

        return frame

    def _columns(self, rows: pd.DataFrame) -> Callable[[np.ndarray], dict[str, Any]]:
        """From predictions of `rows` to what follows the id and the kept columns. There may be no rows."""
        task, intervals, level = self.run.task, self._intervals, self.config.interval
        if intervals and self._alone:
            raise UserError(f"interval needs pairs: {self.run} has no labels for single texts' scores. Remove it.")
        lengths = text_lengths(rows, self.run.data.text_columns) if intervals else np.empty(0)
        novelty = {"novelty": self._novelty.percentiles(rows)} if self._novelty else {}

        def columns(predictions: np.ndarray) -> dict[str, Any]:
            own = {"score": predictions[:, 0]} if self._alone else task.columns(predictions, self._thresholds)
            ends = intervals.columns(task, level, predictions, lengths, self._thresholds) if intervals and level else {}
            refuse_clashes({}, own, ends, novelty)
            return own | ends | novelty

        return columns

    @property
    def output_columns(self) -> list[str]:
        rows = pd.DataFrame({name: pd.Series(dtype="str") for name in self.text_names})
        return list(self._columns(rows)(np.empty((0, len(self.run.task.outputs)))))

    def _as_named(self, columns: Any) -> list[str]:
        return [self._names.get(name, name) for name in columns]


def refuse_clashes(copied: Iterable[str], *made: Iterable[str]) -> None:
    """An output's columns, the input's and those that are `made`, must have different names."""
    taken: set[str] = set()
    for name in chain(*made):
        if name in taken:
            raise UserError(
                f'The output would have two columns "{name}", since a target or a class has that name. Ask for fewer '
                "columns, or train with another name for it."
            )
        if name in copied:
            raise UserError(
                f'"{name}" is a column of the predictions, so the input\'s cannot be copied beside it. '
                "Take it out of keep, or rename it in the input."
            )
        taken.add(name)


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
    if run.in_standard_format:
        raise UserError(f"models does nothing: {run} holds one model. Remove it.")
    for name in names or [""]:
        if name not in held:
            raise UserError(f'models: {run} has no model "{name}". Its models are {", ".join(held)}.')
    return list(dict.fromkeys(names))
