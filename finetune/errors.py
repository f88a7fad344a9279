"""The error that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in the input or settings. The command line prints its message with no traceback."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the names when none is near."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f'Did you mean "{nearest[0]}"?'
    shown = ", ".join(f'"{each}"' for each in names[:20]) + (", ..." if len(names) > 20 else "")
    return f"Choose from {shown}." if names else "There is nothing to choose from."
