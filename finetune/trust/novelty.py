"""How unlike the training texts a text is, as the share of held-out texts that lie nearer.

A text is measured by its wording alone: its length, how much it repeats itself, and how rare its words and word pairs
are. So one measure serves every kind of run and export, and no model runs for it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.data.template import normal_text
from finetune.tables.copies import mixed, text_keys
from finetune.tables.folds import unit_codes

FEWEST_TEXTS = 5
"""A word or pair counts as known once it is in this many different texts. A rarer one, such as a name, is not kept."""

_MOST_ROWS, _MOST_CHARACTERS = 20_000, 6_000_000
_LONGEST = 20_000
_BLOCK_CHARACTERS = 1 << 19
# A column with fewer different texts, such as a prompt that many rows share, shows too little of what is usual.
_VARIED = 200
_QUANTILES = 2000
# The least spread of a trait, so that one which never varied in training does not make every new text novel.
_LEAST_SPREAD = 0.02
# The last traits are rarities. A text whose words are unusually familiar is not novel.
_RARITIES = 2


@dataclass(frozen=True)
class _Words:
    """Some texts' different words, or word pairs: for each, its text, its hash and how often it is there."""

    texts: np.ndarray
    hashes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, texts: np.ndarray, hashes: np.ndarray) -> "_Words":
        keys, counts = np.unique(texts.astype(np.int64) << 32 | hashes, return_counts=True)
        return cls(keys >> 32, keys.astype(np.uint32), counts)


@dataclass(frozen=True)
class _Reading:
    count: int
    words: _Words
    pairs: _Words
    # [texts]: how many bytes each text's words have.
    letters: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "_Reading":
        """A punctuation mark is a word, and so is each character of a script such as Chinese, which has no spaces."""
        encoded = [normal_text(text)[:_LONGEST].lower().encode() for text in texts]
        letters = np.frombuffer(b" ".join([b"", *encoded, b""]), np.uint8)
        opens, values = _byte_tables()
        steps = letters[:-1].astype(np.uint16) << 8 | letters[1:]
        starts = np.flatnonzero(opens[steps])
        hashes = np.add.reduceat(values[steps], starts, dtype=np.uint32)
        edges = np.cumsum([0, *(len(each) + 1 for each in encoded)])
        owners = np.arange(len(texts)).repeat(np.diff(starts.searchsorted(edges)))
        joined = owners[1:] == owners[:-1]
        pairs = hashes[:-1] * np.uint32(0x9E3779B1) + hashes[1:]
        sizes = np.add.reduceat(letters[1:] > 32, edges[:-1], dtype=np.int32)
        return cls(len(texts), _Words.of(owners, hashes), _Words.of(owners[1:][joined], pairs[joined]), sizes)

    def traits(self, shares: Sequence[np.ndarray]) -> np.ndarray:
        """[texts, traits]. `shares` has, for each of the words and then each pair, the share of texts that hold it."""
        totals, variety, rarity = [], [], []
        for words, share in zip((self.words, self.pairs), shares, strict=True):
            totals.append(total := np.bincount(words.texts, words.counts, self.count))
            variety.append(np.log((np.bincount(words.texts, minlength=self.count) + 1) / (total + 1)))
            rarity.append(np.bincount(words.texts, -np.log(share) * words.counts, self.count) / total.clip(1))
        word_length = np.log((self.letters + 1) / (totals[0] + 1))
        return np.column_stack([np.log1p(totals[0]), word_length, *variety, *rarity])


@cache
def _byte_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each two neighbouring bytes: whether the second opens a word, and what it adds to its word's hash."""
    before, this = np.divmod(np.arange(1 << 16), 256)
    inside = np.array([chr(code).isalnum() or code >= 128 for code in range(256)])
    opens = (this > 32) & (~inside[before] | ~inside[this] | (this >= 0xE0))
    values = mixed((np.where(opens, 0, before) << 8 | this).astype(np.uint64)).astype(np.uint32)
    return opens, values * (this > 32)


@dataclass(frozen=True)
class Profile:
    """What is usual in one column's texts."""

    # The hashes of the known words and pairs, and the share of texts that hold each. The last share is for any other.
    words: np.ndarray
    word_shares: np.ndarray
    pairs: np.ndarray
    pair_shares: np.ndarray
    mean: np.ndarray
    # [traits, traits]: turns traits into deviations, each from what the traits before it would suggest.
    whitening: np.ndarray

    @classmethod
    def fit(cls, texts: Sequence[str], units: np.ndarray) -> tuple["Profile", np.ndarray]:
        """Also gives each text's distance, with the texts of its own unit left out of the counts."""
        reading, stored, held_out = _Reading.of(texts), list[tuple[np.ndarray, np.ndarray]](), []
        others = len(texts) - np.bincount(units)[units]
        for words in (reading.words, reading.pairs):
            codes, hashes = pd.factorize(words.hashes)
            counts = np.bincount(codes)
            own = pd.factorize(units[words.texts] * len(hashes) + codes)[0]
            held_out.append(_shares(counts[codes] - np.bincount(own)[own], others[words.texts]))
            # Sorted, since the order in which words came would tell which of them stood in one text.
            known = np.flatnonzero(counts >= FEWEST_TEXTS)
            known = known[np.argsort(hashes[known])]
            stored.append((hashes[known], _shares(np.append(counts[known], 0), len(texts)).astype(np.float32)))
        traits = usual = reading.traits(held_out)
        for _ in range(2):  # A few empty or broken training texts must not make such texts look ordinary.
            spread = np.cov(usual.T, bias=True) + _LEAST_SPREAD**2 * np.eye(traits.shape[1])
            profile = cls(*stored[0], *stored[1], usual.mean(0), np.linalg.inv(np.linalg.cholesky(spread)))
            distances = profile._distances(traits)
            usual = traits[distances <= np.quantile(distances, 0.97)]
        return profile, distances

    def distances(self, texts: Sequence[str]) -> np.ndarray:
        found = [np.empty(0)]
        for reading in map(_Reading.of, _blocks(texts)):
            words, pairs = self._indexes
            shares = [
                self.word_shares[words.get_indexer(pd.Index(reading.words.hashes))],
                self.pair_shares[pairs.get_indexer(pd.Index(reading.pairs.hashes))],
            ]
            found.append(self._distances(reading.traits(shares)))
        return np.concatenate(found)

    @cached_property
    def _indexes(self) -> tuple[pd.Index, pd.Index]:
        return pd.Index(self.words), pd.Index(self.pairs)

    def _distances(self, traits: np.ndarray) -> np.ndarray:
        # Not a matrix product, whose rounding would depend on a row's neighbours.
        deviations = ((traits - self.mean)[:, None] * self.whitening).sum(2)
        deviations[:, -_RARITIES:] = deviations[:, -_RARITIES:].clip(0)
        return np.sqrt((deviations**2).sum(1))


def _shares(counts: np.ndarray, texts: np.ndarray | int) -> np.ndarray:
    return np.where(counts >= FEWEST_TEXTS, counts, 1) / (texts + 1)


def _blocks(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    start = size = 0
    for stop, text in enumerate(texts, 1):
        if (size := size + min(len(text), _LONGEST) + 8) >= _BLOCK_CHARACTERS or stop == len(texts):
            yield texts[start:stop]
            start, size = stop, 0


@dataclass(frozen=True)
class Novelty:
    """A row is as far out as the farthest of its texts."""

    FILE = "novelty.safetensors"

    # Columns that may change places share a profile.
    columns: list[list[str]]
    profiles: list[Profile]
    # Sorted distances of held-out rows, and of a comparison's texts by themselves.
    of_rows: np.ndarray
    of_lone_texts: np.ndarray

    @classmethod
    def fit(cls, rows: pd.DataFrame, data: Data, group: str | None, compares: bool) -> "Novelty | None":
        """None if the rows are all copies of one, so that none can be held out."""
        rows = _sample(rows, data)
        units = unit_codes(rows, data, group)
        # Without a group that is much of the table, too few texts are left to stand for all of them.
        if group and 3 * np.bincount(units).max() > len(rows):
            units = unit_codes(rows, data, None)
        if not units.any():
            return None
        either = data.text if compares else data.swap
        sets = [either] * bool(either) + [[name] for name in data.text_columns if name not in either]
        found = [pd.factorize(pd.concat([rows[name] for name in names])) for names in sets]
        enough = min(_VARIED, max(len(texts) for _, texts in found) / 2)
        columns, profiles, distances = [], [], dict[str, np.ndarray]()
        for names, (codes, texts) in zip(sets, found, strict=True):
            if len(texts) >= enough:
                firsts = np.unique(codes, return_index=True)[1]
                profile, held_out = Profile.fit(texts.tolist(), units[firsts % len(rows)])
                columns.append(names)
                profiles.append(profile)
                distances |= dict(zip(names, held_out[codes].reshape(len(names), -1), strict=True))
        lone = [_farthest(distances, without=name) for name in (data.text if compares else ())]
        return cls(columns, profiles, _quantiles(_farthest(distances)), _quantiles(np.ravel(lone)))

    def percentiles(self, rows: pd.DataFrame) -> np.ndarray:
        """[rows], from 0 to 1. A comparison's rows that lack its second column are lone texts."""
        distances = {
            name: profile.distances(rows[name].tolist())
            for names, profile in zip(self.columns, self.profiles, strict=True)
            for name in names
            if name in rows
        }
        held_out = self.of_rows if len(distances) == sum(map(len, self.columns)) else self.of_lone_texts
        return held_out.searchsorted(_farthest(distances)) / len(held_out)


def _sample(rows: pd.DataFrame, data: Data) -> pd.DataFrame:
    """Enough rows to know what is usual. Their texts decide which, so that row order has no say."""
    order = np.argsort(text_keys(rows, data), kind="stable")
    some = rows.take(order[np.linspace(0, len(order) - 1, min(len(order), _MOST_ROWS)).astype(int)])
    columns = (some[name] for name in data.text_columns)
    sizes = sum((each.str.len().clip(upper=_LONGEST) * ~each.duplicated()).to_numpy() for each in columns)
    return some[np.cumsum(sizes) <= _MOST_CHARACTERS]


def _farthest(distances: dict[str, np.ndarray], without: str | None = None) -> np.ndarray:
    return np.max([each for name, each in distances.items() if name != without], axis=0)


def _quantiles(distances: np.ndarray) -> np.ndarray:
    count = min(len(distances), _QUANTILES)
    return np.sort(distances)[np.linspace(0, len(distances) - 1, count).round().astype(int)]
