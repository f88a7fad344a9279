"""Prediction with a probe: its backbones' embeddings, then its stored heads."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from finetune.config.parse import parse
from finetune.config.probes import ProbeConfig
from finetune.inference.predictor import Pending, PredictOptions, Predictor
from finetune.inference.residents import loading
from finetune.probes.spans import span_offsets
from finetune.probes.stored_heads import Arrays, Inputs, apply_head, chances
from finetune.runs.files import reading
from finetune.runs.run import Run
from finetune.tables.categories import feature_values
from finetune.tables.copies import fingerprint
from finetune.tables.pairs import model_inputs

if TYPE_CHECKING:
    from finetune.data.batch import Batcher
    from finetune.probes.embedder import Embedder
    from finetune.runtime.device import Compute


def assemble(vectors: Sequence[np.ndarray], rows: pd.DataFrame, config: ProbeConfig) -> Inputs:
    """vectors: [rows, spans, width] for each pooling of each layer of each backbone, or twice the rows for pairs."""
    embeddings = np.concatenate(vectors, axis=2)
    if config.head.scaling == "unit":
        for part in np.split(embeddings, np.cumsum([each.shape[2] for each in vectors[:-1]], dtype=int), axis=2):
            part /= np.linalg.norm(part, axis=2, keepdims=True).clip(1e-12)
    features = feature_values(rows, config.data)
    if len(embeddings) == len(rows):
        return Inputs(embeddings, features, span_offsets(rows, config.data, config.embed.spans))
    first, second = embeddings[::2], embeddings[1::2]
    if config.task == "comparisons":
        return Inputs(first - second, features, turning=first.shape[2])
    mean = (first + second) / 2
    if config.data.swap_targets:
        return Inputs(np.concatenate([mean, first - second], axis=2), features, turning=first.shape[2])
    return Inputs(mean, features)


class ProbePredictor(Predictor):
    def __init__(self, run: Run, options: PredictOptions) -> None:
        self.run, self.options = run, options
        self.config = parse(ProbeConfig, run.config)
        self.numeric, self.extra = self.config.embed.offset_columns, self.config.embed.mention_columns
        within = self.config.data.text_columns[0]
        self.spans = [replace(span, within=span.within or within) for span in self.config.embed.spans.values()]
        self._heads: dict[str, Arrays] = {}
        self._last: dict[str, Inputs] = {}

    def prepare(self, rows: pd.DataFrame, models: Sequence[str] | None = None) -> Pending:
        if not len(rows):
            return lambda: np.empty((0, len(self.run.task.outputs)))
        inputs = self._prepare_inputs(rows)
        return lambda: self.apply(inputs(), np.arange(len(rows)), models or self.run.predicting_models)

    def predict(self, rows: pd.DataFrame, model: str | None = None) -> np.ndarray:
        if model is None or not len(rows):
            return super().predict(rows)
        # A teacher labels the same pool once for each fold, and all folds share the backbones.
        if (key := fingerprint(rows)) not in self._last:
            self._last = {key: self._prepare_inputs(rows)()}
        return self.apply(self._last[key], np.arange(len(rows)), [model])

    def apply(self, inputs: Inputs, rows: np.ndarray, models: Sequence[str]) -> np.ndarray:
        """The mean of the models' predictions for these rows of `inputs`."""
        return np.mean([self._apply(self._head(name), inputs, rows) for name in models], axis=0)

    def _apply(self, head: Arrays, inputs: Inputs, rows: np.ndarray) -> np.ndarray:
        scores = apply_head(self.config.head.kind, head, inputs, rows)
        if "temperature" not in head:
            return scores
        alone = self.run.task.compares and not inputs.turning
        return scores / head["temperature"] if alone else chances(scores, head["temperature"])

    @loading()
    def _head(self, model: str) -> Arrays:
        if model in self._heads:
            return self._heads[model]
        path = self.run.path / model / "head.safetensors"
        with reading(path):
            arrays = {name: array.astype(np.float64) for name, array in load_file(path).items()}
        if self.options.resident:
            self._heads[model] = arrays
        return arrays

    @cached_property
    @loading()
    def _embedders(self) -> "list[Embedder]":
        from finetune.probes.embedder import Embedder

        _, data = model_inputs(pd.DataFrame(), self.config.data, self.config.task)
        return [Embedder(name, data, self.config.embed, self.options.fast) for name in self.run.bases()]

    def _prepare_inputs(self, rows: pd.DataFrame) -> Callable[[], Inputs]:
        texts, _ = model_inputs(rows, self.config.data, self.config.task)
        work = [partial(self._embed, embedder, embedder.batcher(texts)) for embedder in self._embedders]
        use = self.options.residents.use
        return lambda: assemble([vectors for each in work for vectors in use(each)], rows, self.config)

    def _embed(self, embedder: "Embedder", batcher: "Batcher") -> list[np.ndarray]:
        self.options.residents.admit(embedder, embedder.source, self._compute, embedder.unload)
        return embedder.embed(batcher)

    @cached_property
    def _compute(self) -> "Compute":
        from finetune.inference.passes import computes_for

        return computes_for(self.config.embed.precision, self.options.fast)[0]
