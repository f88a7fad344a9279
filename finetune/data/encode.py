"""A table's texts as flat arrays of tokens: the one encoding that training and every prediction share."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from finetune.config.data import Cut, Data
from finetune.data.offsets import FIELDS
from finetune.data.template import Part, input_parts
from finetune.data.tokenizer import Cells, Frame, Passage, read_passages, reader_for
from finetune.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

# The tokenizer holds about 100 bytes a token, so it is handed a bounded amount of text at a time.
CHUNK_ROWS = 1024
CHUNK_CHARACTERS = 1 << 20
# Fewer rows than this are quicker to tokenise than the tokenizer is to fingerprint.
FEWEST_CACHED = 16


@dataclass(frozen=True)
class Encoded:
    """Row i's tokens are `ids[offsets[i]:offsets[i + 1]]`, special tokens included. Every row has at least one.

    `arrays` has a value per token: "type", "part" (an index into `parts`) and, on request, "word", "sentence" and
    "paragraph" (numbered through each whole part) and "span" ([tokens, 2]: characters in the column as it was written).
    All but "type" are -1 for special tokens, and "span" is also -1 for a template's fixed text.
    """

    ids: np.ndarray
    offsets: np.ndarray
    arrays: dict[str, np.ndarray]
    parts: tuple[str, ...]
    # [rows, parts]: how many tokens were cut. An estimate for a text of which only an end was read.
    lost: np.ndarray
    # How many special tokens open and close each row.
    opening: int
    closing: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def cut(self) -> np.ndarray:
        return np.asarray(self.lost.any(axis=1))

    def decode(self, row: int, tokenizer: Any) -> str:
        return str(tokenizer.decode(self.ids[self.offsets[row] : self.offsets[row + 1]].tolist()))


def encode(rows: pd.DataFrame, data: Data, tokenizer: Any, max_length: int, *, arrays: Collection[str] = ()) -> Encoded:
    """Tokenise each part, cut the parts to `max_length` in all, and join them as the tokenizer joins a pair."""
    parts, reader = input_parts(data), reader_for(tokenizer)
    wanted = sorted(set(arrays) - {"part", "type"})  # Those two are always there.
    names = tuple(part.name for part in parts)
    frame = reader.single if len(parts) == 1 else reader.pair
    joiner = _Joiner(frame, len(parts), 1 + sum(len(FIELDS[name]) for name in wanted), reader.stand_in)
    room = max_length - joiner.special_count
    if room < 1:
        raise UserError(
            f"A max_length of {max_length} leaves no room for text beside the input's {joiner.special_count} special "
            "tokens. Raise train.max_length or infer.max_length."
        )
    order = [names.index(name) for name in dict.fromkeys(data.cut_order)]
    remember = len(rows) >= FEWEST_CACHED
    for chunk in _chunks(rows, parts):
        columns = [
            read_passages(cells, part, reader, max_length, wanted, remember)
            for part, cells in zip(parts, chunk, strict=True)
        ]
        joiner.add(list(zip(*columns, strict=True)), room, order, data.cut)
    return joiner.finish(names, wanted)


def share_room(totals: Sequence[int], room: int, order: Sequence[int]) -> list[int]:
    """How many tokens each part keeps. Parts in `order` give way one after another, then the longest of the rest."""
    kept = list(totals)
    if sum(kept) <= room:
        return kept
    for part in order:
        kept[part] = max(0, min(kept[part], room - sum(kept) + kept[part]))
    # Shortest first, each takes up to an equal share of what is left. An odd token thus goes to the longest, or among
    # equals to the last, as in the tokenizer's own truncation of a pair.
    for place, part in enumerate(sorted(range(len(kept)), key=kept.__getitem__)):
        kept[part] = min(kept[part], room // (len(kept) - place))
        room -= kept[part]
    return kept


def kept_at_start(count: int, cut: Cut) -> int:
    """How many of the `count` tokens that a part keeps are its first. The rest are its last."""
    if cut == "both":
        return (count + 1) // 2
    return count if cut == "start" else 0


def _chunks(rows: pd.DataFrame, parts: Sequence[Part]) -> Iterator[list[list[Cells]]]:
    """Each part's cells, for a bounded number of rows and characters at a time."""
    columns = {name: rows[name].array for part in parts for name in part.columns}
    for first in range(0, len(rows), CHUNK_ROWS):
        whole = len(rows) <= CHUNK_ROWS
        texts = {name: (each if whole else each[first : first + CHUNK_ROWS]).tolist() for name, each in columns.items()}
        count, start, size = min(CHUNK_ROWS, len(rows) - first), 0, 0
        for end, cells in enumerate(zip(*texts.values(), strict=True), start=1):
            size += sum(map(len, cells))
            if size >= CHUNK_CHARACTERS or end == count:
                yield [
                    list(zip(*(texts[name][start:end] for name in part.columns), strict=True)) or [()] * (end - start)
                    for part in parts
                ]
                start, size = end, 0


class _Joiner:
    """Collects rows laid out as prefix, part, separator, part, ..., suffix."""

    def __init__(self, frame: Frame, parts: int, fields: int, stand_in: int) -> None:
        gaps = [frame.prefix, *[frame.separator] * (parts - 1), frame.suffix]
        self.special_count = sum(len(ids) for ids, _ in gaps)
        self._frame, self._stand_in = frame, stand_in
        self._gaps = [np.array([ids] + [[-1] * len(ids)] * (fields - 1), dtype=np.int32) for ids, _ in gaps]
        # A row is a series of runs of one type and part: each special token, and each part's text.
        types, numbers = list(gaps[0][1]), [-1] * len(gaps[0][1])
        for part, (_, gap_types) in enumerate(gaps[1:]):
            types += [frame.later_type if part else frame.first_type, *gap_types]
            numbers += [part] + [-1] * len(gap_types)
        self._run_types, self._run_parts = np.array([types], dtype=np.int8), np.array([numbers], dtype=np.int16)
        self._tables = [self._gaps[0][:, :0]]
        self._kept: list[int] = []
        self._totals: list[int] = []

    def add(self, rows: Sequence[Sequence[Passage]], room: int, order: Sequence[int], cut: Cut) -> None:
        tables = []
        for passages in rows:
            totals = [passage.total for passage in passages]
            kept = share_room(totals, room, order)
            tables.append(self._gaps[0])
            for passage, count, gap in zip(passages, kept, self._gaps[1:], strict=True):
                first = kept_at_start(count, cut)
                tables.append(passage.table[:, :first])
                if first < count:
                    tables.append(passage.table[:, first - count :])
                tables.append(gap)
            if not self.special_count and not kept[0]:  # Every row needs at least one token.
                tables.append(np.array([[self._stand_in]] + [[-1]] * (len(gap) - 1), dtype=np.int32))
                kept = totals = [1]
            self._kept += kept
            self._totals += totals
        self._tables.append(np.concatenate(tables, axis=1))

    def finish(self, parts: tuple[str, ...], wanted: Sequence[str]) -> Encoded:
        table = np.concatenate(self._tables, axis=1)
        self._tables.clear()
        kept, totals = np.array([self._kept, self._totals], dtype=np.int64).reshape(2, -1, len(parts))
        runs = np.ones((len(kept), self._run_parts.size), dtype=np.int64)
        runs[:, self._run_parts[0] >= 0] = kept
        arrays: dict[str, np.ndarray] = {
            "type": self._run_types.repeat(len(kept), axis=0).repeat(runs.ravel()),
            "part": self._run_parts.repeat(len(kept), axis=0).repeat(runs.ravel()),
        }
        fields = iter(range(1, len(table)))
        for name in wanted:
            places = [next(fields) for _ in FIELDS[name]]
            arrays[name] = table[places[0]] if len(places) == 1 else table[places[0] : places[-1] + 1].T
        offsets = np.zeros(len(kept) + 1, dtype=np.int64)
        runs.sum(axis=1).cumsum(out=offsets[1:])
        opening, closing = len(self._frame.prefix[0]), len(self._frame.suffix[0])
        return Encoded(table[0], offsets, arrays, parts, totals - kept, opening, closing)
