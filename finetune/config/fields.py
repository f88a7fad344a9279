"""What a setting can say about itself, beyond its type and default."""

from typing import Any


def limits(low: float | None = None, high: float | None = None, *, above: float | None = None) -> dict[str, Any]:
    """Field metadata for a number: `low` and `high` are allowed values, `above` is not."""
    return {"low": low, "high": high, "above": above}


OUTSIDE_IDENTITY = {"identity": False}
"""Field metadata for a setting that does not change results, so that a run resumes under another value."""

OTHER_KEYS = {"other_keys": True}
"""Field metadata for the mapping that collects a section's remaining keys: the arguments of its `_target_`."""
