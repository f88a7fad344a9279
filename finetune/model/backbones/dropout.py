"""Dropout in a transformers config, where every family has its own names for it."""

import re
from typing import Any

# These belong to task heads, which are never loaded.
_OF_HEADS = r"classif|^(summary|pooler|qa|cls|final)_"


def _rates(config: Any) -> list[str]:
    values = config.to_dict().items()
    return [key for key, value in values if "drop" in key and type(value) in (int, float)]


def _drops_layers(key: str) -> bool:
    return "layerdrop" in key or "path" in key


def set_dropout(config: Any, dropout: float, attention_dropout: float | None) -> None:
    """Dropping whole layers is another technique, and is always off."""
    for key in _rates(config):
        rate = attention_dropout if "att" in key and attention_dropout is not None else dropout
        setattr(config, key, 0.0 if _drops_layers(key) else rate)


def dropout_keys(config: Any) -> tuple[list[str], list[str]]:
    """The keys that this family's layers read: those for attention alone, and the rest."""
    known = type(config)().to_dict()  # A checkpoint's file may carry keys that its family never reads.
    keys = [key for key in _rates(config) if key in known and not (_drops_layers(key) or re.search(_OF_HEADS, key))]
    return [key for key in keys if "att" in key], [key for key in keys if "att" not in key]
