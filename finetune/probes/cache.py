"""Embeddings on disk, found by content. Reading them needs neither torch nor transformers.

    <cache>/<backbone>/backbone.json
    <cache>/<backbone>/<texts and settings>/<pooling>-<layer>.safetensors

With a file for each layer and pooling, any subset of what was once computed is there.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from finetune.config.data import Data
from finetune.config.parse import to_dict
from finetune.config.probes import Embed, ProbeConfig
from finetune.console import Progress, say
from finetune.errors import UserError, user_path
from finetune.launcher import is_main_process
from finetune.model.backbones.source import cached_revision, resolve_layers, split_revision
from finetune.runs.files import atomic_file, digest, read_json, write_json
from finetune.tables.copies import fingerprint

if TYPE_CHECKING:
    from finetune.data.batch import Batcher

# Raised when the same texts and settings come to give other embeddings.
_VERSION = 1


def cache_folder(settings: Embed) -> Path:
    if folder := settings.cache or os.environ.get("FINETUNE_EMBEDDINGS"):
        return user_path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "finetune", "embeddings")


class EmbeddingCache:
    """One backbone's embeddings. `content` is its `backbone_fingerprint`."""

    def __init__(self, name: str, content: str, data: Data, settings: Embed) -> None:
        self.name, self.data, self.settings = name, data, settings
        self.revision = split_revision(name)[1] or cached_revision(name)
        self.folder = cache_folder(settings) / digest([_VERSION, content, self.revision])

    def shape(self) -> tuple[int, int] | None:
        """The backbone's depth and width, if it has been used before."""
        with suppress(UserError):
            about = read_json(self.folder / "backbone.json")
            return about["depth"], about["width"]
        return None

    def write_shape(self, depth: int, width: int) -> None:
        """The first write, before anything is computed, so it is where a cache that cannot be written shows."""
        try:
            write_json(self.folder / "backbone.json", {"name": self.name, "depth": depth, "width": width})
        except UserError as error:
            raise UserError(f"{error} This is the cache of embeddings, which embed.cache places.") from error

    def read(self, rows: pd.DataFrame, layers: Sequence[int]) -> list[np.ndarray] | None:
        """[rows, spans, width] for each pooling of each layer, or None if any is missing or damaged."""
        with suppress(OSError, SafetensorError):
            return [load_file(path)["vectors"] for path in self._files(rows, layers)]
        return None

    def write(self, rows: pd.DataFrame, layers: Sequence[int], vectors: Sequence[np.ndarray]) -> None:
        for path, array in zip(self._files(rows, layers), vectors, strict=True):
            with atomic_file(path) as temporary:
                save_file({"vectors": np.ascontiguousarray(array)}, temporary)

    def _files(self, rows: pd.DataFrame, layers: Sequence[int]) -> list[Path]:
        data, settings = self.data, self.settings
        columns = list(dict.fromkeys([*data.text_columns, *settings.offset_columns, *settings.mention_columns]))
        text: list[object] = [data.text, data.template, data.cut_order, data.replace]
        # These are left out at the values that earlier embeddings were made with, so that those are still found.
        if data.normalize:
            text.append("normalize")
        if data.cut != "start":
            text.append(data.cut)
        spans = [to_dict(span) for span in settings.spans.values()]
        key = digest([fingerprint(rows[columns]), text, spans, settings.max_length, settings.precision])
        return [self.folder / key / f"{name}-{layer}.safetensors" for layer in layers for name in settings.pooling]


class Embeddings:
    """Making one checks the backbone, the layers and the spans, and reads no weights. `tables` are by name."""

    def __init__(self, name: str, content: str, tables: dict[str, pd.DataFrame], config: ProbeConfig) -> None:
        self.name, self._tables, self._config = name, tables, config
        self._found: dict[str, list[np.ndarray]] = {}
        self._missing: dict[str, Batcher] = {}
        self._look_up(content)
        if len(self._found) < len(tables):
            from finetune.probes.embedder import Embedder

            self._embedder = Embedder(name, config.data, config.embed, config.fast)
            source = self._embedder.source
            # Opening a Hub model may have fetched it, or a new revision of it.
            self._look_up(content, (source.depth, source.width))
            self._missing = {
                key: self._embedder.batcher(rows) for key, rows in tables.items() if key not in self._found
            }

    def _look_up(self, content: str, shape: tuple[int, int] | None = None) -> None:
        settings = self._config.embed
        self._cache = EmbeddingCache(self.name, content, self._config.data, settings)
        self.revision = self._cache.revision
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
            with Progress("Embedding", int(batcher.costs.sum()), speak=is_main_process()) as progress:
                found[key] = self._embedder.embed(batcher, progress.advance)
            self._cache.write(self._tables[key], self._layers, found[key])
        if self._missing:
            self._embedder.unload()
        return found
