"""Which rows a model and its ancestors were fitted on, kept as hashes of the texts."""

from pathlib import Path

import numpy as np

from finetune.runs.files import read_json, write_json


def write_fitted(folder: Path, keys: np.ndarray) -> None:
    """keys: `text_keys` of every row whose label shaped the model in `folder`, directly or through another model."""
    # One string of 16 hex digits a key, since JSON readers round large integers.
    write_json(folder / "fitted.json", {"text_keys": np.unique(keys).astype(">u8").tobytes().hex()})


def read_fitted(folder: Path) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(read_json(folder / "fitted.json")["text_keys"]), ">u8").astype(np.uint64)
