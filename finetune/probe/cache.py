"""Embeddings on disk, found by content. Reading them needs neither torch nor transformers.

    <cache>/<backbone>/backbone.json
    <cache>/<backbone>/<texts and settings>/<pooling>-<layer>.safetensors

With a file for each layer and pooling, any subset of what was once computed is there.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from finetune.config.data import Data
from finetune.config.parse import to_dict
from finetune.config.probe import Embed
from finetune.data.rows import fingerprint
from finetune.errors import UserError
from finetune.paths import user_path
from finetune.runs.files import atomic_file, digest, read_json, write_json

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
        revision = None if Path(name).is_dir() else _hub_revision(name)
        self.folder = cache_folder(settings) / digest([_VERSION, content, revision])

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
        text = [data.text, data.template, data.cut_order, data.replace]
        spans = [to_dict(span) for span in settings.spans.values()]
        key = digest([fingerprint(rows[columns]), text, spans, settings.max_length, settings.precision])
        return [self.folder / key / f"{name}-{layer}.safetensors" for layer in layers for name in settings.pooling]


def _hub_revision(name: str) -> str | None:
    """The commit of a Hub model that this machine last fetched."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # Not a Hub name either. Opening the backbone says so.
        if isinstance(path := try_to_load_from_cache(name, "config.json"), str):
            return Path(path).parent.name
    return None
