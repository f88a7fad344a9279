"""Telling rows by their texts: exact keys, and which rows are copies of each other.

Two texts are copies if they differ only in case, spacing, punctuation or Unicode form, or if they are long and share
most of their wording. Two rows are copies if all their texts are. Time and memory are linear in the text.
"""

import hashlib
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data

SHORTEST_SKETCHED = 200
"""Bytes of letters and digits, about 45 English words. In a shorter text, a few words may be all that is scored."""

_CHUNK_ROWS = 2000
_CHUNK_BYTES = 1 << 18
_BINS, _EMPTY = 64, np.uint16(0xFFFF)
# Of the 8-byte runs in either of two texts, the share that is in both. Changing one word in twenty leaves 0.8.
_SHARED = 0.55
# More look-alikes than this, and than this share of the different texts, are one template around different answers.
_MOST_COPIES, _MOST_SHARE = 10, 0.05


class _Ignored(dict[int, int | None]):
    """A table for `str.translate` that drops punctuation, spaces and invisible characters. Symbols and emoji stay."""

    def __missing__(self, code: int) -> int | None:
        self[code] = None if unicodedata.category(chr(code)) in _DROPPED or chr(code) in "`´" else code
        return self[code]


_DROPPED = {"Pc", "Pd", "Ps", "Pe", "Pi", "Pf", "Po", "Zs", "Zl", "Zp", "Cc", "Cf"}
_IGNORED = _Ignored()
_ASCII_IGNORED = bytes(code for code in range(128) if _IGNORED[code] is None)
_ASCII_LOWER = bytes(range(256)).lower()


def text_keys(rows: pd.DataFrame, data: Data) -> np.ndarray:
    """A hash of each row's text columns. It ignores their order, spaces at the ends and how accents are stored."""
    return hash_cells(*(rows[name] for name in sorted(data.text_columns)))


def hash_cells(*columns: Any) -> np.ndarray:
    """One uint64 a row, the same on every machine and in every version."""
    stripped = [(str(cell).strip() for cell in _each(column)) for column in columns]
    digests = bytearray()
    for text in stripped[0] if len(columns) == 1 else map("\0".join, zip(*stripped, strict=True)):
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n") if "\r" in text else text)
        digests += hashlib.blake2b(text.encode(), digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


def fingerprint(frame: pd.DataFrame) -> str:
    """A hash of the column names and of every value, in row order."""
    digest = hashlib.sha256()
    for name in sorted(frame.columns):
        digest.update(f"{name!r} {len(frame)}".encode())
        if pd.api.types.is_numeric_dtype(frame[name]):
            values = frame[name].to_numpy("<f8", na_value=np.nan)
            digest.update(np.where(np.isnan(values), np.nan, values + 0.0).tobytes())  # One NaN, and one zero.
        else:
            for cell in map(str, _each(frame[name])):
                digest.update(f"{len(cell)} {cell}".encode())
    return digest.hexdigest()[:16]


def mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's scrambling of each uint64. NumPy's own generators may change between versions."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys


@dataclass(frozen=True)
class Prints:
    """Enough of some rows to know their copies by, and too little to read them from."""

    cells: np.ndarray  # [rows, columns]: a hash of each text's letters and digits.
    sketched: np.ndarray  # [long texts]: those hashes, for each row of `sketches`.
    sketches: np.ndarray  # [long texts, bins]: MinHash of the wording.

    @classmethod
    def of(cls, rows: pd.DataFrame, columns: Sequence[str]) -> "Prints":
        digests, long, waiting, size = bytearray(), [], [], 0
        sketches = [np.empty((0, _BINS), np.uint16)]
        for place, cell in enumerate(str(cell) for name in columns for cell in _each(rows[name])):
            letters = cell.encode().translate(_ASCII_LOWER, _ASCII_IGNORED) if cell.isascii() else _letters(cell)
            digests += hashlib.sha256(letters).digest()[:8]
            if len(letters) >= SHORTEST_SKETCHED:
                long.append(place)
                waiting.append(letters)
                if (size := size + len(letters)) > _CHUNK_BYTES:
                    sketches.append(_sketch(waiting))
                    waiting, size = [], 0
        keys = np.frombuffer(digests, "<u8")
        if waiting:
            sketches.append(_sketch(waiting))
        return cls(keys.reshape(len(columns), len(rows)).T, keys[long], np.concatenate(sketches))

    @classmethod
    def joined(cls, each: Sequence["Prints"]) -> "Prints":
        return cls(*(np.concatenate([getattr(one, name) for one in each]) for name in cls.__dataclass_fields__))

    def take(self, rows: np.ndarray) -> "Prints":
        kept = np.isin(self.sketched, self.cells[rows])
        return Prints(self.cells[rows], self.sketched[kept], self.sketches[kept])

    def stored(self) -> dict[str, Any]:
        return {"columns": self.cells.shape[1]} | {name: each.tobytes().hex() for name, each in vars(self).items()}

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> "Prints":
        cells, sketched, sketches = (bytes.fromhex(stored[name]) for name in cls.__dataclass_fields__)
        by_row = np.frombuffer(cells, "<u8").reshape(-1, stored["columns"])
        return cls(by_row, np.frombuffer(sketched, "<u8"), np.frombuffer(sketches, "<u2").reshape(-1, _BINS))

    @property
    def keys(self) -> np.ndarray:
        """[rows]: equal for rows that differ only in case, spacing, punctuation or Unicode form, in any table."""
        return mixed(self.cells).sum(1)

    def copies(self, judge: "Prints | None" = None) -> np.ndarray:
        """[rows]: equal for these rows' copies of each other. Row order has no say in which those are.

        With `judge`, some of these rows, only those count in telling whether look-alikes are a template.
        """
        keys, first = np.unique(self.sketched, return_index=True)
        if len(keys) < 2:
            return self.keys
        sets = _look_alikes(self.sketches[first])
        most = max(_MOST_COPIES, _MOST_SHARE * len(pd.unique((judge or self).cells.ravel())))
        counted = None if judge is None else np.isin(keys, judge.sketched)
        is_template = np.bincount(sets, counted)[sets] > most
        least_of_set = keys[np.unique(sets, return_index=True)[1]]
        leaders = np.where(is_template, keys, least_of_set[sets])
        places = pd.Index(keys).get_indexer(self.cells.ravel()).reshape(self.cells.shape)  # type: ignore[arg-type]
        return mixed(np.where(places >= 0, leaders[places], self.cells)).sum(1)

    def copies_with(self, other: "Prints") -> tuple[np.ndarray, np.ndarray]:
        """`copies` over both tables: ours, then theirs."""
        if self.cells.shape[1] != other.cells.shape[1]:
            return self.keys, other.keys
        both = Prints.joined([self, other]).copies()
        return both[: len(self.cells)], both[len(self.cells) :]

    def found_in(self, other: "Prints") -> np.ndarray:
        """[rows]: whether `other`, which has as many columns, holds a copy."""
        both = Prints.joined([self, other]).copies(judge=other)
        return np.isin(both[: len(self.cells)], both[len(self.cells) :])


def _letters(text: str) -> bytes:
    # Upper case comes first, since a dotless i has no folded form of its own.
    return unicodedata.normalize("NFKC", text.replace("´", "")).upper().casefold().translate(_IGNORED).encode()


def _sketch(texts: list[bytes]) -> np.ndarray:
    """[texts, bins]: the least hash in each bin, over one 8-byte run in eight. A run's own bytes decide which."""
    joined, ends = b"".join(texts), np.cumsum([len(each) for each in texts])
    letters = np.frombuffer(joined, np.uint8)
    chosen = letters[:-7] * np.uint8(151) + letters[1:-6] * np.uint8(43) + letters[2:-5] * np.uint8(205) < 32
    chosen[(ends[:-1, None] - np.arange(1, 8)).ravel()] = False  # These would run into the next text.
    starts = np.flatnonzero(chosen)
    hashes = np.ndarray(len(chosen), "<u8", joined, strides=(1,))[starts]
    hashes *= np.uint64(0x9E3779B97F4A7C15)
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0xBF58476D1CE4E5B9)
    words = hashes.view("<u2").reshape(-1, 4)
    runs_per_text = np.diff(starts.searchsorted(ends), prepend=0)
    bins = words[:, 3] >> 10  # A hash's top six bits.
    places = (np.arange(len(texts)) * _BINS).repeat(runs_per_text) + bins
    sketches = np.full(len(texts) * _BINS, _EMPTY)
    np.minimum.at(sketches, places, np.ascontiguousarray(words[:, 2]))
    return sketches.reshape(-1, _BINS)


def _look_alikes(sketches: np.ndarray) -> np.ndarray:
    """From 0, equal for sketches that are linked by agreeing in most bins.

    Only those that share all four bins of a band are compared, and each with just the next such one.
    """
    from scipy.sparse import coo_array, csgraph

    count, links = len(sketches), [np.empty((2, 0), int)]
    for band in sketches.view("<u8").T:
        shared = np.flatnonzero(pd.Series(band).duplicated(keep=False).to_numpy() & (~band != 0))
        order = shared[np.argsort(band[shared], kind="stable")]
        pairs = np.stack([order[:-1], order[1:]])[:, band[order[:-1]] == band[order[1:]]]
        for start in range(0, pairs.shape[1], _CHUNK_ROWS):
            left, right = sketches[some := pairs[:, start : start + _CHUNK_ROWS]]
            same = left == right
            neither = (same & (left == _EMPTY)).sum(1)
            links.append(some[:, same.sum(1) - neither >= _SHARED * (_BINS - neither)])
    ends = np.concatenate(links, axis=1)
    return csgraph.connected_components(coo_array((np.ones(ends.shape[1]), ends), (count, count)), directed=False)[1]


def _each(column: Any) -> Iterator[Any]:
    for start in range(0, len(column), _CHUNK_ROWS):
        yield from column.iloc[start : start + _CHUNK_ROWS].tolist()
