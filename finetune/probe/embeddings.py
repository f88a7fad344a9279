"""One backbone's embeddings of a run's tables: from the cache, or else computed and cached."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from finetune.config.probe import ProbeConfig
from finetune.console import say
from finetune.model.layers import resolve_layers
from finetune.probe.cache import EmbeddingCache, cache_folder

if TYPE_CHECKING:
    from finetune.data.batch import Batcher

_SECONDS_BETWEEN_LINES = 30


class Embeddings:
    """Making one checks the backbone, the layers and the spans, and reads no weights. `tables` are by name."""

    def __init__(self, name: str, content: str, tables: dict[str, pd.DataFrame], config: ProbeConfig) -> None:
        self.name, self._tables, self._config = name, tables, config
        self._found: dict[str, list[np.ndarray]] = {}
        self._missing: dict[str, Batcher] = {}
        self._look_up(content)
        if len(self._found) < len(tables):
            from finetune.predict.embedder import Embedder

            self._embedder = Embedder(name, config.data, config.embed, config.fast)
            # Opening a Hub model may have fetched it, or a new revision of it.
            self._look_up(content, (self._embedder.source.depth, self._embedder.source.width))
            self._missing = {
                key: self._embedder.batcher(rows) for key, rows in tables.items() if key not in self._found
            }

    def _look_up(self, content: str, shape: tuple[int, int] | None = None) -> None:
        settings = self._config.embed
        self._cache = EmbeddingCache(self.name, content, self._config.data, settings)
        if shape:
            self._cache.write_shape(*shape)
        if shape := self._cache.shape():
            self._layers = resolve_layers(settings.layers, shape[0], "embed.layers")
            self.width = shape[1] * len(self._layers) * len(settings.pooling)
            found = {key: self._cache.read(rows, self._layers) for key, rows in self._tables.items()}
            self._found = {key: vectors for key, vectors in found.items() if vectors}

    def take(self) -> dict[str, list[np.ndarray]]:
        """For each table, [rows, spans, width] for each pooling of each layer. They are not kept here."""
        found, self._found = self._found, {}
        if found:
            say(f"{self.name}: the {' and '.join(found)} rows' embeddings are in {cache_folder(self._config.embed)}.")
        for key, batcher in self._missing.items():
            encoded = batcher.encoded
            say(
                f"{self.name}: embedding {len(encoded):,} {key} rows of {encoded.lengths.mean():,.0f} tokens on "
                f"average; {encoded.cut.mean():.1%} are cut at embed.max_length={self._config.embed.max_length}."
            )
            with _progress(int(batcher.costs.sum())) as advance:
                found[key] = self._embedder.embed(batcher, advance)
            self._cache.write(self._tables[key], self._layers, found[key])
        if self._missing:
            self._embedder.unload()
        return found


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and otherwise a line now and then."""
    from rich import get_console
    from rich.progress import Progress

    terminal, last_line = get_console().is_terminal, time.monotonic()
    with Progress(transient=True, disable=not terminal, speed_estimate_period=600) as bar:
        task = bar.add_task("Embedding", total=total)

        def advance(tokens: int) -> None:
            nonlocal last_line
            bar.advance(task, tokens)
            if not terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                say(f"  {bar.tasks[0].percentage:.0f}%, {bar.tasks[0].time_remaining or 0:,.0f} s left")

        yield advance
