"""A run that keeps its models in memory between calls."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from finetune.config.outputs import ExplainConfig, PredictConfig
from finetune.config.parse import Config, parse
from finetune.config.training import Fast
from finetune.errors import UserError, is_path
from finetune.inference.predictor import PredictOptions, Predictor, predictor_for
from finetune.inference.scoring import Scoring
from finetune.inference.sentences import Explainer
from finetune.inference.shards import find_inputs
from finetune.runs.results import score_lines
from finetune.runs.run import Run
from finetune.tables.cells import frame_of
from finetune.trust.evidence import Evidence

_NOT_FOR_A_CALL = ("run", "input", "output", "sample", "fast", "trust_code")
_EXPLAINED_CHARACTERS = 1 << 22


class LoadedRun(Run):
    """Models are loaded by the first `predict`, and stay as far as they fit. With `resident=False`, only one does."""

    def __init__(
        self, path: "str | os.PathLike[str]", trust_code: bool = False, *, fast: Fast = "auto", resident: bool = True
    ) -> None:
        super().__init__(path)
        self.options = PredictOptions(trust_code, fast, resident, serving=resident)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the path, and loads the models for itself."""
        return type(self), (self.path,), {"options": replace(self.options)}

    @cached_property
    def _predictor(self) -> Predictor:
        return predictor_for(self, self.options)

    @cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self)

    def predict(self, source: Any, **settings: Any) -> pd.DataFrame:
        """The id column and the predictions, for a DataFrame, a column of texts, a path, a glob or a data set.

        Keywords are the command's settings: text, keep, models, raw, grades, interval, novelty, id, join, encoding,
        columns and quoting. A DataFrame's or a Series' index is kept, so the result can be assigned to it.
        """
        return self.apply(self.scoring(self.settings(settings)), source)

    def explain(self, source: Any, **settings: Any) -> pd.DataFrame:
        """A row for each sentence of `source`, with its effect on each target. Keywords are the command's settings."""
        config = _parsed(ExplainConfig, "explain", settings)
        scoring = self.scoring(config.predicting(keep=config.keep))
        explainer, chunks = Explainer(scoring, config.only, config.unit), scoring.read(self._as_table(scoring, source))
        parts = [part for chunk in chunks for part in explainer.split(chunk, _EXPLAINED_CHARACTERS)]
        return pd.concat([explainer.prepare(part)().frame() for part in parts], ignore_index=True)

    def settings(self, given: Mapping[str, Any]) -> PredictConfig:
        return _parsed(PredictConfig, "predict", given)

    def scoring(self, config: PredictConfig) -> Scoring:
        return Scoring(self, self._predictor, config, self._evidence)

    def apply(self, scoring: Scoring, source: Any) -> pd.DataFrame:
        source = self._as_table(scoring, source)
        frames = [scoring.prepare(chunk)() for chunk in scoring.read(source)]
        result = frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)
        if isinstance(source, pd.DataFrame):
            result.index = source.index
        return result

    def _as_table(self, scoring: Scoring, source: Any) -> Any:
        if isinstance(source, np.ndarray) and source.ndim != 1:
            raise UserError(f"An array of texts must have one dimension, not {source.ndim}. Or pass a DataFrame.")
        if _is_column(source):
            scoring.score_alone()
            if len(names := scoring.input_columns) > 1:
                raise UserError(f"{self} reads several columns ({', '.join(names)}). Pass a DataFrame that has them.")
            source = frame_of({names[0]: source if isinstance(source, pd.Series) else _values(source)})
            scoring.data = replace(scoring.data, id=None)
        elif isinstance(source, str) and not _may_be_a_table(source):
            raise UserError(f'"{source[:80]}" is not a file. To score one text, put it in a list: predict([text]).')
        elif isinstance(source, str | os.PathLike):
            source = [each.source for each in find_inputs(source)]
        return source

    def _repr_html_(self) -> str:
        """What a notebook shows: the table of scores."""
        record = self.metrics
        scores = score_lines(self)
        rows = "".join(
            f"<tr><th>{escape(name)}</th><td>{'undefined' if score is None else f'{score:,.4f}'}</td></tr>"
            for name, score in scores
        )
        notes = ["It has no folds and no test labels, so it has no score."] * (not scores)
        if record["selected_on_validation"]:
            notes.append("Checkpoints were chosen on the validation rows, so the CV score is somewhat optimistic.")
        table = f"<table><thead><tr><th></th><th>{escape(self.metric)}</th></tr></thead><tbody>{rows}</tbody></table>"
        # These classes keep Jupyter from reading a name with dollar signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self.kind)} run <code>{escape(str(self))}</code>'
            f"</p>{table * bool(scores)}{''.join(f'<p>{note}</p>' for note in notes)}</div>"
        )


def _parsed(cls: type[Config], command: str, given: Mapping[str, Any]) -> Config:
    if refused := [key for key in given if key in _NOT_FOR_A_CALL]:
        raise UserError(f"{refused[0]} is not a setting of a loaded run's {command}. Use finetune.{command} for it.")
    return parse(cls, given) if given else cls()


def _is_column(source: Any) -> bool:
    tables = str | bytes | Mapping | pd.DataFrame | pa.Table
    return isinstance(source, Iterable) and not isinstance(source, tables) and not hasattr(source, "with_format")


def _values(column: Any) -> list[Any]:
    return column.to_pylist() if isinstance(column, pa.Array | pa.ChunkedArray) else list(column)


def _may_be_a_table(name: str) -> bool:
    return is_path(name) or (len(name) < 256 and bool(re.search(r"^hf://|^~|\.[a-zA-Z]{2,7}(#.*)?$", name)))
