"""Where each token lies in the text as it was written, before any replacement: its span, word, sentence, paragraph."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from os.path import commonprefix

import numpy as np

from finetune.config.data import evened
from finetune.data.template import Part, Replacement

# Where some characters start in a text, those characters, and what they become.
Edit = tuple[int, str, str]

_MAY_BE_UNEVEN = re.compile(r"\r\n|[^\r]?[^\x00-\x7f]+")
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


def locate(
    part: Part, cells: Sequence[str], offsets: Sequence[tuple[int, int]], arrays: Sequence[str]
) -> list[np.ndarray]:
    """Each field of `arrays`, [tokens], from the tokens' `offsets` in `part.render(cells)`.

    A span counts in its column as the user gave it, and is -1 in fixed text. Units are found before any replacement.
    """
    versions = [part.versions(cell) for cell in cells]
    pieces = part.pieces([each[-1] for each in versions])
    text = "".join(pieces)
    # Some tokenizers count the space before a word as the word's own.
    trimmed = [(end - len(text[start:end].lstrip()), end) for start, end in offsets]
    spans = np.array(trimmed, dtype=np.int64).reshape(-1, 2)
    starts = np.array([0, *accumulate(map(len, pieces))])
    originals = part.pieces([each[0] for each in versions])
    original_starts = np.array([0, *accumulate(map(len, originals))])
    owner = np.searchsorted(starts[1:-1], np.maximum(spans[:, 1] - 1, 0), side="right")
    spans = np.maximum(spans - starts[owner, None], 0)
    for column, steps in enumerate(versions):
        inside = owner == 2 * column + 1
        for replacement, before in reversed(list(zip(part.replacements, steps, strict=False))):
            spans[inside] = _undo(spans[inside], _replaced(replacement, before))
    last = spans[:, 1] - 1 + original_starts[owner]
    for column, cell in enumerate(cells):
        if "span" in arrays and versions[column][0] != cell:
            inside, indent = owner == 2 * column + 1, len(cell) - len(cell.lstrip())
            spans[inside] = _undo(spans[inside], _evened(cell[indent:])) + indent
    spans[owner % 2 == 0] = -1
    fields: list[np.ndarray] = []
    for name in arrays:
        fields += list(spans.T) if name == "span" else [unit_numbers(name, "".join(originals), last)]
    return fields


def unit_numbers(unit: str, text: str, places: np.ndarray) -> np.ndarray:
    """The number of the word, sentence or paragraph that holds each of the characters at `places`."""
    first, end = len(text) - len(text.lstrip()), int(places.max(initial=0)) + 1
    starts = [found.end() for found in UNITS[unit].finditer(text, first, end)]
    return np.searchsorted(starts, places, side="right")


def _replaced(replacement: Replacement, before: str) -> Iterator[Edit]:
    pattern, template = replacement
    return ((found.start(), found[0], found.expand(template)) for found in pattern.finditer(before))


def _evened(before: str) -> Iterator[Edit]:
    """What `evened` does, a line end or a letter at a time."""
    for found in _MAY_BE_UNEVEN.finditer(before):
        if (run := found[0]) == "\r\n":
            yield found.start(), run, "\n"
        elif evened(run) != run:
            starts = [place for place, each in enumerate(run) if not (place and _joins_a_letter(each))]
            for start, end in pairwise([*starts, len(run)]):
                yield found.start() + start, run[start:end], evened(run[start:end])


def _joins_a_letter(character: str) -> bool:
    """A mark, or the vowel or final consonant of a Korean syllable."""
    return unicodedata.category(character).startswith("M") or "\u1160" <= character <= "\u11ff"


def _undo(spans: np.ndarray, changes: Iterable[Edit]) -> np.ndarray:
    """Move spans in a changed text to the text before. New characters stand for all that they replaced."""
    edits, growth, limit = [(-1, -1, -1, -1)], 0, spans.max(initial=0)
    for place, old, new in changes:
        if (start := place + growth) > limit:
            break
        # Characters that a replacement copies at either end, as in "\1 \2", keep their own places.
        head = len(commonprefix([old, new]))  # noqa: RUF071
        tail = len(commonprefix([old[head:][::-1], new[head:][::-1]]))  # noqa: RUF071
        edits.append((start + head, start + len(new) - tail, place + head, place + len(old) - tail))
        growth += len(new) - len(old)
    new_start, new_end, old_start, old_end = np.array(edits).T

    def moved(characters: np.ndarray, if_new: np.ndarray) -> np.ndarray:
        edit = np.searchsorted(new_start, characters, side="right") - 1
        return np.where(characters < new_end[edit], if_new[edit], characters + (old_end - new_end)[edit])

    ends = moved(spans[:, 1] - 1, old_end - 1) + 1
    return np.stack([np.minimum(moved(spans[:, 0], old_start), ends), ends], axis=1)
