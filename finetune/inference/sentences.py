"""Each sentence's effect on a prediction: the score with that sentence, minus the score without it.

Where the user asks for words or paragraphs, those stand in for sentences throughout.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
import pandas as pd

from finetune.config.outputs import Unit
from finetune.data.offsets import UNITS
from finetune.errors import UserError, suggest
from finetune.inference.scoring import Chunk, Scoring, refuse_clashes
from finetune.tables.cells import first, frame_of, quoted

MOST_SENTENCES, MOST_CHARACTERS = 1000, 100_000
"""In one row. It is scored once for each sentence, so its cost grows with the square of its length."""

# What comes before a full stop that ends no sentence, and before one that ends it only if a capital follows.
_SHORTENED = re.compile(r"(\b(Mrs?|Ms|Dr|Prof|vs|ca|bzw|e\.g|i\.e)|^\d\d?|(?<!\S)[^\W\d]\. [^\W\d])\Z", re.M)
_INITIALS = re.compile(r"\b(etc|[^\W\d]\.[^\W\d])\Z")
_TWO_INITIALS = re.compile(r"(?<!\S)[^\W\d]\. [^\W\d]\.")


@dataclass(frozen=True)
class Effects:
    chunk: Chunk
    # The run's name for each explained column, and the input's.
    columns: dict[str, str]
    unit: Unit
    outputs: list[str]
    # [rows, outputs]: the whole texts' predictions.
    scores: np.ndarray
    # [sentences, 4]: each one's row, its place in `columns`, its first character and the one after its last.
    sentences: np.ndarray
    # [sentences, outputs]. NaN for a sentence that holds a span which the model needs.
    values: np.ndarray

    def frame(self) -> pd.DataFrame:
        rows, columns, starts, ends = self.sentences.T
        texts = [self.chunk.rows[name].tolist() for name in self.columns]
        cells = [texts[column][row][start:end] for row, column, start, end in self.sentences.tolist()]
        which = {"column": pd.array(list(self.columns.values()), "string")[columns]} if len(texts) > 1 else {}
        places = which | {self.unit: pd.array(cells, "string"), "start": starts, "end": ends}
        copied, values = self.chunk.take(rows).copied, dict(zip(self.outputs, self.values.T, strict=True))
        refuse_clashes(copied, places, values)
        return frame_of(copied | places | values)


class Explainer:
    def __init__(self, scoring: Scoring, only: Sequence[str] | None, unit: Unit) -> None:
        self._scoring, self._only, self._unit = scoring, only, unit

    @property
    def _columns(self) -> dict[str, str]:
        """Looked up late: whether a run of comparisons gets pairs is known only once the input has been opened."""
        names = self._scoring.text_names
        for name in () if self._only is None else self._only or [""]:
            if name not in names.values():
                raise UserError(f'only: "{name}" is not a text column that is read. {suggest(name, names.values())}')
        return {ours: theirs for ours, theirs in names.items() if self._only is None or theirs in self._only}

    def counts(self, chunk: Chunk) -> np.ndarray:
        """How many sentences each row has. Refuses a row that is past the limits."""

        def refuse(sizes: np.ndarray, most: int, unit: str) -> None:
            if (row := first(sizes > most)) is not None:
                raise UserError(
                    f"The row with id {quoted(str(chunk.ids[row]))} has {sizes[row]:,} {unit}, and explain takes up to "
                    f"{most:,} in a row. Shorten its text, or split it into several rows."
                )

        refuse(
            np.sum([chunk.rows[name].str.len().to_numpy(int) for name in self._columns], axis=0),
            MOST_CHARACTERS,
            "characters",
        )
        counts = np.bincount(self._sentences(chunk)[:, 0], minlength=len(chunk))
        refuse(counts, MOST_SENTENCES, f"{self._unit}s")
        return counts

    def split(self, chunk: Chunk, characters: int) -> Iterator[Chunk]:
        """In parts whose versions, one for each sentence, hold about that many characters."""
        return self._scoring.split(chunk, characters, self.counts(chunk) + 1)

    def prepare(self, chunk: Chunk) -> Callable[[], Effects]:
        """Tokenise now. Calling the result runs the models."""
        scoring, columns, sentences = self._scoring, self._columns, self._sentences(chunk)
        # A row's whole text follows its versions, the last of which a model that cuts long texts reads as the same.
        counts = np.bincount(sentences[:, 0], minlength=len(chunk)) + 1
        wholes, places = counts.cumsum() - 1, np.arange(len(sentences)) + sentences[:, 0]
        versions = chunk.rows.take(np.arange(len(chunk)).repeat(counts)).reset_index(drop=True)
        needed = np.zeros(len(versions), bool)
        for number, name in enumerate(columns):
            texts, own = chunk.rows[name].tolist(), sentences[:, 1] == number
            cuts = np.zeros((len(versions), 2), int)
            cuts[places[own]] = _cuts(texts, sentences[own])
            needed |= self._move_spans(versions, name, cuts)
            repeated = (text for text, count in zip(texts, counts.tolist(), strict=True) for _ in range(count))
            shorter = [text[:start] + text[end:] for text, (start, end) in zip(repeated, cuts.tolist(), strict=True)]
            versions[name] = pd.Series(shorter, dtype=chunk.rows[name].dtype)
        pending = scoring.predictor.prepare(versions, scoring.models)

        def effects() -> Effects:
            found = pending()
            values = np.where(needed[places, None], np.nan, found[wholes[sentences[:, 0]]] - found[places])
            return Effects(chunk, columns, self._unit, scoring.outputs, found[wholes], sentences, values)

        return effects

    def _sentences(self, chunk: Chunk) -> np.ndarray:
        texts = zip(*(chunk.rows[name].tolist() for name in self._columns), strict=True)
        found = [
            (row, column, *place)
            for row, cells in enumerate(texts)
            for column, text in enumerate(cells)
            for place in sentences_of(text, self._unit)
        ]
        return np.array(found, np.int64).reshape(-1, 4)

    def _move_spans(self, versions: pd.DataFrame, column: str, cuts: np.ndarray) -> np.ndarray:
        """Make the offsets in `versions` fit the `cuts` in `column`. One that takes a span is undone and flagged."""
        spans = [span for span in self._scoring.predictor.spans if span.within == column]
        needed = np.zeros(len(versions), bool)
        for span in spans:
            starts = versions[span.start].to_numpy(float)
            ends = versions[span.end].to_numpy(float) if span.end else starts + versions[span.text].str.len().to_numpy()
            needed |= (cuts[:, 0] < ends) & (starts < cuts[:, 1])
        cuts[needed] = 0
        for name in {name for span in spans for name in (span.start, span.end) if name}:
            offsets = versions[name].to_numpy(float)
            versions[name] = offsets - (offsets >= cuts[:, 1]) * (cuts[:, 1] - cuts[:, 0])
        return needed


def sentences_of(text: str, unit: Unit = "sentence") -> Iterator[tuple[int, int]]:
    """Where each starts and ends, without the white space around it."""
    ends = (found for found in UNITS[unit].finditer(text) if not _goes_on(text, found))
    edges = [0, *(found.end() for found in ends), len(text)]
    for start, end in pairwise(edges):
        if inked := text[start:end].lstrip():
            yield end - len(inked), end - len(inked) + len(inked.rstrip())


def _goes_on(text: str, end: re.Match[str]) -> bool:
    """Whether a full stop only closes a title, a list's number or an initial."""
    if not end[0].startswith(". ") or "\n" in end[0]:
        return False
    before = max(0, end.start() - 6), end.start()
    if _SHORTENED.search(text, *before) or _TWO_INITIALS.match(text, max(0, end.start() - 1)):
        return True
    return bool(_INITIALS.search(text, *before)) and text[end.end() : end.end() + 1].islower()


def _cuts(texts: Sequence[str], sentences: np.ndarray) -> np.ndarray:
    """[sentences, 2]: what goes with each, for one column. Of the spaces on its two sides, a paragraph's end stays."""
    found = []
    for row, own in groupby(sentences[:, [0, 2, 3]].tolist(), itemgetter(0)):
        text, (_, starts, ends) = texts[row], zip(*own, strict=True)
        lefts, rights = (starts[0], *ends[:-1]), (*starts[1:], ends[-1])
        for left, start, end, right in zip(lefts, starts, ends, rights, strict=True):
            ends_paragraph = start > starts[0] and text.count("\n", end, right) > text.count("\n", left, start)
            found.append((left, end) if end == ends[-1] or ends_paragraph else (start, right))
    return np.array(found, int).reshape(-1, 2)
