"""Where each token lies in the text as it was written, before any replacement: its span, word, sentence, paragraph."""

import re
from collections.abc import Sequence
from itertools import accumulate
from os.path import commonprefix

import numpy as np

from finetune.data.template import Part, Replacement

_BLANK_LINE = r"\n[^\S\n]*\n\s*"
_CLOSERS = r"""["'”’»)\]」』）]*"""

# Each match ends where the next unit starts, so a unit owns the white space after it.
UNITS = {
    "word": re.compile(r"\s+"),
    "sentence": re.compile(rf"[.!?…؟।]{_CLOSERS}\s+|[。！？]+{_CLOSERS}\s*|{_BLANK_LINE}"),
    "paragraph": re.compile(_BLANK_LINE),
}
FIELDS = {unit: (unit,) for unit in UNITS} | {"span": ("start", "end")}
"""The per-token arrays that can be asked for, and the numbers that each holds for a token."""


def locate(part: Part, cells: Sequence[str], offsets: Sequence[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
    """Trace tokens' `offsets` in `part.render(cells)` back to the original text.

    Returns spans [tokens, 2] in the token's own column (-1 in fixed text), and the place [tokens] of each token's
    last character in the whole part.
    """
    versions = [part.versions(cell) for cell in cells]
    pieces = part.pieces([each[-1] for each in versions])
    text = "".join(pieces)
    # Some tokenizers count the space before a word as the word's own.
    trimmed = [(end - len(text[start:end].lstrip()), end) for start, end in offsets]
    spans = np.array(trimmed, dtype=np.int64).reshape(-1, 2)
    starts = np.array([0, *accumulate(map(len, pieces))])
    original_starts = np.array([0, *accumulate(map(len, part.pieces(cells)))])
    owner = np.searchsorted(starts[1:-1], np.maximum(spans[:, 1] - 1, 0), side="right")
    spans = np.maximum(spans - starts[owner, None], 0)
    for column, steps in enumerate(versions):
        inside = owner == 2 * column + 1
        for replacement, before in reversed(list(zip(part.replacements, steps, strict=False))):
            spans[inside] = _undo(spans[inside], replacement, before)
    last = spans[:, 1] - 1 + original_starts[owner]
    spans[owner % 2 == 0] = -1
    return spans, last


def unit_numbers(unit: str, text: str, places: np.ndarray) -> np.ndarray:
    """The number of the word, sentence or paragraph that holds each of the characters at `places`."""
    first, end = len(text) - len(text.lstrip()), int(places.max(initial=0)) + 1
    starts = [found.end() for found in UNITS[unit].finditer(text, first, end)]
    return np.searchsorted(starts, places, side="right")


def _undo(spans: np.ndarray, replacement: Replacement, before: str) -> np.ndarray:
    """Move spans in the replaced text to the text `before`. New characters stand for all that they replaced."""
    pattern, template = replacement
    edits, growth, limit = [(-1, -1, -1, -1)], 0, spans.max(initial=0)
    for found in pattern.finditer(before):
        if found.start() + growth > limit:
            break
        old, new = found[0], found.expand(template)
        # Characters that a replacement copies at either end, as in "\1 \2", keep their own places.
        head = len(commonprefix([old, new]))  # noqa: RUF071
        tail = len(commonprefix([old[head:][::-1], new[head:][::-1]]))  # noqa: RUF071
        start = found.start() + growth
        edits.append((start + head, start + len(new) - tail, found.start() + head, found.end() - tail))
        growth += len(new) - len(old)
    new_start, new_end, old_start, old_end = np.array(edits).T

    def moved(characters: np.ndarray, if_new: np.ndarray) -> np.ndarray:
        edit = np.searchsorted(new_start, characters, side="right") - 1
        return np.where(characters < new_end[edit], if_new[edit], characters + (old_end - new_end)[edit])

    ends = moved(spans[:, 1] - 1, old_end - 1) + 1
    return np.stack([np.minimum(moved(spans[:, 0], old_start), ends), ends], axis=1)
