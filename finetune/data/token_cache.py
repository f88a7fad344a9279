"""Tokenised texts, remembered by content, to be shared by equal rows, a sweep's trials and a blend's members."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from finetune.data.align import locate, unit_numbers
from finetune.data.text import Part
from finetune.data.tokenizer import Reader, Tokens

MOST_TEXTS = 100_000
MOST_BYTES = 256 << 20
# Texts are read to this many tokens, or a multiple of it, so that runs at different lengths share them.
REACH = 2048

Cells = tuple[str, ...]


class Passage(NamedTuple):
    """One part of one row. `table` is [fields, tokens]: the ids, then the arrays that were asked for."""

    table: np.ndarray
    total: int


class TokenCache:
    """Drops the passage that was used longest ago once it is full."""

    def __init__(self) -> None:
        self._passages: OrderedDict[bytes, Passage] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Passage | None:
        with self._lock:
            if key in self._passages:
                self._passages.move_to_end(key)
            return self._passages.get(key)

    def put(self, key: bytes, passage: Passage) -> None:
        with self._lock:
            if self._passages.setdefault(key, passage) is passage:
                self._bytes += passage.table.nbytes
            while len(self._passages) > MOST_TEXTS or self._bytes > MOST_BYTES:
                self._bytes -= self._passages.popitem(last=False)[1].table.nbytes


CACHE = TokenCache()


def read_passages(
    rows: Sequence[Cells], part: Part, reader: Reader, max_length: int, arrays: Sequence[str], remember: bool
) -> list[Passage]:
    """One part of each row, with its first `max_length` tokens or more. Equal rows are tokenised once."""
    limit = -(-max_length // REACH) * REACH
    found: dict[Cells, Passage] = {}
    keys: dict[Cells, bytes] = {}
    distinct = dict.fromkeys(rows)
    if remember:
        replacements = [(pattern.pattern, text) for pattern, text in part.replacements]
        settings = repr((reader.fingerprint, part.fixed, replacements, limit, arrays))
        start = hashlib.sha256(settings.encode())
        for cells in distinct:
            digest = start.copy()
            for cell in cells:
                digest.update(cell.encode() + b"\xff")  # No UTF-8 text holds this byte.
            keys[cells] = digest.digest()
            if (passage := CACHE.get(keys[cells])) is not None:
                found[cells] = passage
    new = [cells for cells in distinct if cells not in found]
    for cells, tokens in zip(new, reader.read([part.render(each) for each in new], limit, bool(arrays)), strict=True):
        found[cells] = _passage(part, cells, tokens, arrays)
        if remember:
            CACHE.put(keys[cells], found[cells])
    return [found[cells] for cells in rows]


def _passage(part: Part, cells: Cells, tokens: Tokens, arrays: Sequence[str]) -> Passage:
    fields: list[Sequence[int] | np.ndarray] = [tokens.ids]
    if arrays:
        spans, last = locate(part, cells, tokens.offsets)
        original = "".join(part.pieces(cells))
        for name in arrays:
            fields += list(spans.T) if name == "span" else [unit_numbers(name, original, last)]
    return Passage(np.array(fields, dtype=np.int32), tokens.total)
