"""The error that a user can fix, and reading what users type: names that are nearly right, and paths."""

import os
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class UserError(Exception):
    """A mistake in the input or settings. The command line prints its message with no traceback."""


class GpuFull(UserError):
    """A model, or one text, does not fit in what is left of a GPU's memory."""


class NoRows(UserError):
    """A table has a header and nothing more."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the names when none is near."""
    names = list(known)
    same = [each for each in names if each.casefold() == name.casefold()]
    # "text" is as much a part of full_text as of text_id, and the nearer spelling is no likelier.
    longer = [each for each in names if name in each.split("_")]
    if nearest := same or longer[:3] or get_close_matches(name, names, n=1):
        return "Did you mean " + " or ".join(f'"{each}"' for each in nearest) + "?"
    shown = ", ".join(f'"{each}"' for each in names[:20]) + (", ..." if len(names) > 20 else "")
    return f"Choose from {shown}." if names else "There is nothing to choose from."


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~/` expanded. `Path.expanduser` raises on a name such as `~notes.csv`, which it takes for a user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_path(text: str) -> bool:
    """Whether something is there. `Path.exists` raises on a name as long as an essay."""
    return os.path.exists(text)  # noqa: PTH110
