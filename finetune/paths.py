"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~/` expanded. `Path.expanduser` raises on a name such as `~notes.csv`, which it takes for a user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_path(text: str) -> bool:
    """Whether something is there. `Path.exists` raises on a name as long as an essay."""
    return os.path.exists(text)  # noqa: PTH110
