"""Prediction with a probe: its backbones' embeddings, then its stored heads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from finetune.config.parse import parse
from finetune.config.probes import ProbeConfig
from finetune.console import say
from finetune.errors import UserError
from finetune.inference.predictor import PredictOptions
from finetune.probes.spans import span_offsets
from finetune.probes.stored_heads import Arrays, Inputs, apply_head
from finetune.runs.files import reading
from finetune.runs.run import Run
from finetune.tables.copies import fingerprint

if TYPE_CHECKING:
    from finetune.probes.embedder import Embedder


def assemble(vectors: Sequence[np.ndarray], rows: pd.DataFrame, config: ProbeConfig) -> Inputs:
    """vectors: [rows, spans, width] for each pooling of each layer of each backbone."""
    embeddings = np.concatenate(vectors, axis=2)
    if config.head.scaling == "unit":
        for part in np.split(embeddings, np.cumsum([each.shape[2] for each in vectors[:-1]], dtype=int), axis=2):
            part /= np.linalg.norm(part, axis=2, keepdims=True).clip(1e-12)
    features = rows[config.data.features].to_numpy(float)
    return Inputs(embeddings, features, span_offsets(rows, config.data, config.embed.spans))


class ProbePredictor:
    def __init__(self, run: Run, options: PredictOptions) -> None:
        self.run, self.options = run, options
        self.config = parse(ProbeConfig, run.config)
        self.numeric, self.extra = self.config.embed.offset_columns, self.config.embed.mention_columns
        self._embedders: list[Embedder] = []
        self._heads: dict[str, Arrays] = {}
        self._last: dict[str, Inputs] = {}

    def predict(self, rows: pd.DataFrame, model: str | None = None) -> np.ndarray:
        if not len(rows):
            return np.empty((0, len(self.run.task.outputs)))
        if model is None:
            return self.apply(self._embed(rows), np.arange(len(rows)), self.run.predicting_models)
        # A teacher labels the same pool once for each fold, and all folds share the backbones.
        if (key := fingerprint(rows)) not in self._last:
            self._last = {key: self._embed(rows)}
        return self.apply(self._last[key], np.arange(len(rows)), [model])

    def apply(self, inputs: Inputs, rows: np.ndarray, models: Sequence[str]) -> np.ndarray:
        """The mean of the models' predictions for these rows of `inputs`."""
        return np.mean([apply_head(self.config.head.kind, self._head(name), inputs, rows) for name in models], axis=0)

    def _head(self, model: str) -> Arrays:
        if model in self._heads:
            return self._heads[model]
        path = self.run.path / model / "head.safetensors"
        with reading(path):
            arrays = {name: array.astype(np.float64) for name, array in load_file(path).items()}
        if self.options.resident:
            self._heads[model] = arrays
        return arrays

    def _embed(self, rows: pd.DataFrame) -> Inputs:
        from finetune.probes.embedder import Embedder

        if not self._embedders:
            data, settings, fast = self.config.data, self.config.embed, self.options.fast
            self._bases = self.run.bases()
            self._embedders = [Embedder(name, data, settings, fast) for name in self._bases]
        vectors = []
        for place, name in enumerate(self._bases):
            embedder = self._embedders[place]
            batcher = embedder.batcher(rows)
            try:
                vectors += embedder.embed(batcher)
            except UserError as error:
                if "not finite in fp16" not in str(error):
                    raise
                say(f"{name} overflows in fp16, so it predicts in fp32, which is slower.", every_process=True)
                embedder.unload()
                wider = replace(self.config.embed, precision="fp32")
                embedder = self._embedders[place] = Embedder(name, self.config.data, wider, self.options.fast)
                vectors += embedder.embed(batcher)
            if not self.options.resident:
                embedder.unload()
        return assemble(vectors, rows, self.config)
