"""A frozen backbone's pooled token states."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from finetune.config.data import Data
from finetune.config.probes import Embed
from finetune.config.training import Fast
from finetune.console import say
from finetune.data.batch import Batcher, PackedBatch, Segments, ranges, upload
from finetune.data.encode import Encoded
from finetune.errors import UserError
from finetune.fast.paths import speed_up
from finetune.fast.sharing import share_prefixes
from finetune.inference.passes import computes_for, spread_passes
from finetune.inference.residents import loading
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.packed import Backbone
from finetune.model.backbones.source import BackboneSource, resolve_layers
from finetune.probes.spans import span_tokens
from finetune.runtime.device import Compute

_REDUCTIONS = {"mean": Segments.mean, "max": Segments.max, "cls": Segments.first, "last": Segments.last}


class SpanBatcher(Batcher):
    """Its batches have one segment for each span of each text. Spans may overlap, so `keep` may repeat a token."""

    def __init__(self, encoded: Encoded, spans: np.ndarray, window: int | None) -> None:
        """spans: [rows, spans, 2], each one's first token in its row and its count of tokens."""
        super().__init__(encoded, window=window)
        self._spans = spans

    def repeats(self) -> np.ndarray:
        return super().repeats() & (self._spans == np.roll(self._spans, 1, axis=0)).all((1, 2))

    def batch(self, rows: np.ndarray, device: torch.device | str) -> PackedBatch:
        batch, lengths = super().batch(rows, device), self._lengths[rows]
        firsts = self._spans[rows, :, 0] + (lengths.cumsum() - lengths)[:, None]
        sizes = self._spans[rows, :, 1].flatten()
        runs = {"ids": np.arange(len(sizes)).repeat(sizes), "starts": sizes.cumsum() - sizes, "sizes": sizes}
        sent = upload(runs | {"keep": ranges(firsts.ravel(), sizes)}, device)
        segments = Segments(sent["ids"], sent["starts"], sent["sizes"], int(sizes.max()))
        keep = sent["keep"] if batch.keep is None else batch.keep[sent["keep"]]
        return replace(batch, keep=keep, texts=segments, arrays={})


class Embedder:
    """Reads no weights until `embed`, so that settings and texts are checked first."""

    def __init__(self, name: str, data: Data, settings: Embed, fast: Fast) -> None:
        self.source, self.data, self.settings = BackboneSource(name), data, settings
        self.layers = resolve_layers(settings.layers, self.source.depth, "embed.layers")
        self._computes = computes_for(settings.precision, fast)
        self._backbones: dict[int, Backbone] = {}
        if "cls" in settings.pooling and self.source.is_decoder and not settings.spans:
            raise UserError(
                f"embed.pooling=cls cannot work: the first token of {name} sees no other. Use last or mean."
            )

    def batcher(self, rows: pd.DataFrame) -> Batcher:
        spans, window = self.settings.spans, self.source.position_limit
        encoded = self.source.encode(rows, self.data, self.settings.max_length, ["span"] if spans else [])
        if spans:
            return SpanBatcher(encoded, span_tokens(encoded, rows, self.data, spans), window)
        return Batcher(encoded, window=window)

    def embed(self, batcher: Batcher, advance: Callable[[int], None] = lambda tokens: None) -> list[np.ndarray]:
        """[rows, spans, width] for each pooling of each layer. `advance` is told the tokens of each pass."""

        def load(index: int, tokens: int) -> Callable[[PackedBatch], Tensor]:
            if index not in self._backbones:
                with loading():
                    self._backbones[index] = load_backbone(self.source, compute=self._computes[index], frozen=True)
            speed_up(self._backbones[index], self._computes[index], tokens)
            share_prefixes(self._backbones[index], batcher, self._computes[index], self.layers)
            return partial(pool, self._backbones[index])

        def pool(backbone: Backbone, batch: PackedBatch) -> Tensor:
            pooled = []
            for states in backbone(batch, self.layers):
                states = (states if batch.keep is None else states.index_select(0, batch.keep)).float()
                pooled += [_REDUCTIONS[name](batch.texts, states) for name in self.settings.pooling]
            advance(len(batch.ids))
            return torch.stack(pooled, dim=1).unflatten(0, (len(batch.rows), -1))

        vectors = spread_passes(load, batcher, self._computes, self.source)
        if not np.isfinite(vectors).all() and self._leave_fp16():
            vectors = spread_passes(load, batcher, self._computes, self.source)
        if not np.isfinite(vectors).all():
            raise UserError(
                f"{self.source.name} gives values that are not finite in {self._computes[0].precision}. "
                "Its weights may be damaged: download them again, or use another backbone."
            )
        layers = [layer for layer in self.layers for _ in self.settings.pooling]
        widths = [self.source.top_width if layer == self.source.depth else None for layer in layers]
        return [each[..., :width] for each, width in zip(np.moveaxis(vectors, 2, 0), widths, strict=True)]

    def _leave_fp16(self) -> bool:
        """Cards with no bf16 compute in fp16, which some backbones overflow. Returns whether that could be why."""
        if all(each.precision != "fp16" for each in self._computes):
            return False
        say(f"{self.source.name} overflows in fp16: going on in fp32.", every_process=True)
        self._computes = [Compute("fp32", each.fast, each.device) for each in self._computes]
        self.unload()
        return True

    def unload(self) -> None:
        self._backbones.clear()
