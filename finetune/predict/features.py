"""A stack's features: lengths, overlap between two texts, and the user's numeric columns."""

import re
import unicodedata
from functools import lru_cache

import numpy as np
import pandas as pd

from finetune.config.ensemble import Features

_WORD = re.compile(r"\w+")
_ORDERS = (1, 2, 3)


def feature_names(features: Features) -> list[str]:
    names = [f"log {unit} in {column}" for column in features.lengths or () for unit in ("words", "characters")]
    if features.overlap:
        names += ["length ratio", *(f"{order}-gram overlap" for order in _ORDERS)]
    return names + features.columns


def compute_features(rows: pd.DataFrame, features: Features) -> np.ndarray:
    """[rows, features], in the order of `feature_names`. An empty numeric cell is NaN."""
    blocks = []
    for column in features.lengths or ():
        counts = [(len(_WORD.findall(text)), len(text)) for text in map(_plain, rows[column].tolist())]
        blocks.append(np.log1p(np.reshape(counts, (-1, 2))))
    if features.overlap:
        source_grams = lru_cache(256)(_grams)  # Many rows share one source text.
        pairs = zip(*(rows[column].tolist() for column in features.overlap), strict=True)
        shares = [_overlap(_grams(text), source_grams(source)) for text, source in pairs]
        blocks.append(np.reshape(shares, (-1, 1 + len(_ORDERS))))
    blocks += [rows[[column]].astype(float).to_numpy() for column in features.columns]
    return np.hstack([np.zeros((len(rows), 0)), *blocks])


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def _grams(text: str) -> tuple[int, list[set[tuple[str, ...]]]]:
    """The number of words, and the distinct n-grams of each order."""
    words = _WORD.findall(_plain(text).casefold())
    return len(words), [set(zip(*(words[start:] for start in range(order)), strict=False)) for order in _ORDERS]


def _overlap(text: tuple[int, list[set]], source: tuple[int, list[set]]) -> list[float]:
    shares = [len(ours & theirs) / max(len(ours), 1) for ours, theirs in zip(text[1], source[1], strict=True)]
    return [text[0] / max(source[0], 1), *shares]
