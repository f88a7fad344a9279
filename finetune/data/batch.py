"""Packed batches: texts laid end to end with no padding, with the indices that attention and pooling need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.encode import Encoded
from finetune.data.prefixes import Prefixes, find_prefixes, sort_by_prefix
from finetune.data.template import part_number


@dataclass(frozen=True)
class Segments:
    """Items in runs, none of them empty. Every method takes `values: [items, ...]` and gives `[count, ...]`."""

    ids: Tensor  # [items]: each item's segment
    starts: Tensor  # [count]: each segment's first item
    sizes: Tensor  # [count]
    longest: int

    @property
    def count(self) -> int:
        return self.sizes.shape[0]

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.count, *values.shape[1:]).index_add_(0, self.ids, values)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / _along(self.sizes, values)

    def max(self, values: Tensor) -> Tensor:
        lowest = values.new_full((self.count, *values.shape[1:]), -torch.inf)
        return lowest.scatter_reduce(0, _along(self.ids, values).expand_as(values), values, "amax")

    def first(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.starts)

    def last(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.starts + self.sizes - 1)

    def attend(self, values: Tensor, scores: Tensor) -> Tensor:
        """The mean weighted by the softmax of `scores` in each segment. The scores broadcast against the values."""
        weights = (scores - self.spread(self.max(scores.detach()))).exp()
        return self.sum(values * weights) / self.sum(weights)

    def spread(self, values: Tensor) -> Tensor:
        """The other way: `[count, ...]` to `[items, ...]`, giving each item its segment's value."""
        return values.index_select(0, self.ids)


def _along(vector: Tensor, values: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (values.ndim - 1))


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`arange(start, start + size)` for each pair, joined."""
    before = sizes.cumsum() - sizes
    places = (starts - before).repeat(sizes)
    return places + np.arange(len(places))


@dataclass(frozen=True)
class Windows:
    """Windows of `size` tokens, three quarters of that apart. Each repeats the text's outer special tokens."""

    size: int
    opening: int
    closing: int

    @property
    def room(self) -> int:
        return self.size - self.opening - self.closing

    @property
    def step(self) -> int:
        return min(self.size * 3 // 4, self.room)

    def counts(self, lengths: np.ndarray) -> np.ndarray:
        return 1 + -(-np.maximum(lengths - self.size, 0) // self.step)

    def costs(self, lengths: np.ndarray) -> np.ndarray:
        """The tokens in all of each text's windows."""
        return lengths + (self.counts(lengths) - 1) * (self.size - self.step)

    def lay_out(self, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the texts at `starts`: the places of their windows' tokens, the windows' lengths, and the stitch.

        The stitch picks each of the texts' tokens once, in order, from the windows' tokens. Neighbouring windows
        split their overlap in the middle, so that a token comes from the one that gives it more context.
        """
        counts = self.counts(lengths)
        number = ranges(np.zeros_like(counts), counts)
        start, end = starts.repeat(counts), (starts + lengths).repeat(counts)
        body_start = start + self.opening + number * self.step
        body = np.minimum(self.room, end - self.closing - body_start)
        pieces = np.stack([start, body_start, end - self.closing], axis=1)
        sizes = np.stack([np.full_like(body, self.opening), body, np.full_like(body, self.closing)], axis=1)
        window_lengths = sizes.sum(axis=1)

        margin = self.opening + (self.room - self.step) // 2
        first = np.where(number == 0, 0, margin)
        stop = np.where(number == counts.repeat(counts) - 1, window_lengths, margin + self.step)
        stitch = ranges(window_lengths.cumsum() - window_lengths + first, stop - first)
        return ranges(pieces.ravel(), sizes.ravel()), window_lengths, stitch


@dataclass(frozen=True)
class PackedBatch:
    """A text is one attention sequence, or several adjacent ones when it is read in windows."""

    rows: np.ndarray  # [texts], on the host. Half as many where a row is a pair.
    row_index: Tensor  # The same, on the device.
    # What the backbone reads.
    ids: Tensor  # [tokens]
    types: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sequence
    bounds: Tensor  # [sequences + 1], int32
    lengths: tuple[int, ...]  # of the sequences, on the host
    # What pooling reads.
    keep: Tensor | None  # [kept]: the tokens that count, or None for all. Every text keeps at least one.
    texts: Segments  # kept tokens by text
    units: Segments | None  # kept tokens by word, sentence or paragraph
    unit_texts: Segments | None  # those units by text
    arrays: Mapping[str, Tensor]  # [kept, ...]: "part", and "span" if it was encoded
    features: Tensor | None  # [texts, features], float64, in their own units
    # What the backbone may compute once. It still gives states for every token.
    prefixes: Prefixes | None = None


class Batcher:
    """Builds the batch for any rows of an encoded table.

    `window` is the backbone's position limit. Pooling sees only `part`'s tokens, grouped by `unit`, when those are
    given; special tokens belong to neither. A text with no such token is stood in for by its first token.

    `shared_cost` is None until a backbone has proved that it can read shared prefixes once. It is then what a token
    that an earlier text has brought into a pass counts towards the budget, from 0 to 1.
    """

    def __init__(
        self,
        encoded: Encoded,
        *,
        features: np.ndarray | None = None,
        window: int | None = None,
        part: str | None = None,
        unit: str | None = None,
    ) -> None:
        self.encoded = encoded
        self.features = None if features is None or not features.shape[1] else np.asarray(features, dtype=np.float64)
        self._lengths = encoded.lengths
        self._part = None if part is None else part_number(part, encoded.parts, "pooling.part")
        self._unit = unit
        self._windows = None
        if window is not None and self._lengths.max(initial=0) > window:
            self._windows = Windows(window, encoded.opening, encoded.closing)
        self.costs = self._windows.costs(self._lengths) if self._windows else self._lengths
        self._carried = [name for name in ("part", "span") if name in encoded.arrays]
        self.shared_cost: float | None = None

    @cached_property
    def shared_fraction(self) -> float:
        """How much of the table's tokens lies in prefixes that another text has too."""
        return float(self._by_prefix(np.arange(len(self.costs)))[1].sum() / max(1, self.costs.sum()))

    @property
    def texts_per_row(self) -> int:
        """Two where a row is a pair."""
        return len(self.encoded) // len(self.costs)

    def repeats(self) -> np.ndarray:
        """[rows]: whether a row was cut to the very input of the row before it, as the versions in `explain` are."""
        encoded, found = self.encoded, np.zeros(len(self.costs), bool)
        if not encoded.lost.any():
            return found
        texts = self.texts_per_row
        lengths, edges = self._lengths.reshape(-1, texts), encoded.offsets[::texts]
        alike = encoded.cut.reshape(-1, texts)[1:].any(1) & (lengths[1:] == lengths[:-1]).all(1)
        for row in np.flatnonzero(alike).tolist():
            before, this = slice(*edges[row : row + 2]), slice(*edges[row + 1 : row + 3])
            found[row + 1] = all((each[before] == each[this]).all() for each in (encoded.ids, *encoded.arrays.values()))
        if self.features is not None:
            features = self.features.reshape(len(found), -1)
            found[1:] &= np.isclose(features[1:], features[:-1], rtol=0, atol=0, equal_nan=True).all(1)
        return found

    def order(self, rows: np.ndarray) -> np.ndarray:
        """The places in `rows`, in the order that makes the quickest passes. `passes` keeps this order."""
        if self.shared_cost is None:
            return np.argsort(-self.costs[rows], kind="stable")  # Texts of similar length share attention calls.
        return self._by_prefix(rows)[0]

    def passes(self, rows: np.ndarray, budget: int) -> list[np.ndarray]:
        """`rows` in passes of at most `budget` tokens. They change order only to bring shared prefixes together."""
        if self.shared_cost is None:
            return split_passes(rows, self.costs, budget)
        order, shared = self._by_prefix(rows)
        return split_passes(rows[order], self.costs, budget, (shared * (1 - self.shared_cost)).astype(np.int64))

    def _by_prefix(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Only a text's first window is counted here. A batch shares the later ones too, where they are alike."""
        lengths = self._lengths[rows]
        if self._windows:
            lengths = np.where(lengths > self._windows.size, self._windows.size - self._windows.closing, lengths)
        return sort_by_prefix(self.encoded.ids, self.encoded.offsets[rows], lengths)

    def batch(self, rows: np.ndarray, device: torch.device | str) -> PackedBatch:
        encoded, rows = self.encoded, np.array(rows, dtype=np.int64)
        starts, sizes = encoded.offsets[rows], self._lengths[rows]
        pooled = ranges(starts, sizes)
        read, lengths, keep = pooled, sizes, None
        if self._windows and sizes.max() > self._windows.size:
            read, lengths, keep = self._windows.lay_out(starts, sizes)
        if self._part is not None or self._unit:
            chosen, sizes = self._choose(pooled, sizes)
            pooled = pooled[chosen]
            keep = chosen if keep is None else keep[chosen]

        bounds = np.zeros(len(lengths) + 1, dtype=np.int32)
        bounds[1:] = lengths.cumsum()
        host = {
            "row_index": rows,
            "ids": encoded.ids[read].astype(np.int64),
            "types": encoded.arrays["type"][read].astype(np.int64),
            "positions": np.arange(len(read)) - bounds[:-1].repeat(lengths),
            "bounds": bounds,
        }
        host |= {name: encoded.arrays[name][pooled].astype(np.int64, order="C") for name in self._carried}
        if keep is not None:
            host["keep"] = keep
        if self.features is not None:
            host["features"] = self.features[rows]
        runs = {"texts": sizes} | (self._units(pooled, sizes) if self._unit else {})
        for name, each in runs.items():
            host[f"{name}.ids"] = np.arange(len(each)).repeat(each)
            host[f"{name}.starts"], host[f"{name}.sizes"] = each.cumsum() - each, each

        sent = upload(host, device)
        segments = {
            name: Segments(sent[f"{name}.ids"], sent[f"{name}.starts"], sent[f"{name}.sizes"], int(each.max()))
            for name, each in runs.items()
        }
        return PackedBatch(
            rows=rows,
            row_index=sent["row_index"],
            ids=sent["ids"],
            types=sent["types"],
            positions=sent["positions"],
            bounds=sent["bounds"],
            lengths=tuple(lengths.tolist()),
            keep=sent.get("keep"),
            texts=segments["texts"],
            units=segments.get("units"),
            unit_texts=segments.get("unit_texts"),
            arrays={name: sent[name] for name in self._carried},
            features=sent.get("features"),
            prefixes=None if self.shared_cost is None else find_prefixes(host["ids"], lengths),
        )

    def _choose(self, tokens: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places among `tokens` that pooling sees, and how many of them each text has."""
        parts = self.encoded.arrays["part"][tokens]
        chosen = parts >= 0 if self._part is None else parts == self._part
        firsts = sizes.cumsum() - sizes
        counts = np.add.reduceat(chosen, firsts, dtype=np.int64)
        chosen[firsts[counts == 0]] = True
        return np.flatnonzero(chosen), np.maximum(counts, 1)

    def _units(self, tokens: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
        """The token count of each unit, and the unit count of each text."""
        parts, units = self.encoded.arrays["part"][tokens], self.encoded.arrays[str(self._unit)][tokens]
        firsts = sizes.cumsum() - sizes
        opens = np.ones(len(tokens) + 1, dtype=bool)
        opens[1:-1] = (parts[1:] != parts[:-1]) | (units[1:] != units[:-1])
        opens[firsts] = True
        edges = np.flatnonzero(opens)
        return {"units": edges[1:] - edges[:-1], "unit_texts": np.add.reduceat(opens[:-1], firsts, dtype=np.int64)}


class PairBatcher(Batcher):
    """Row i is texts 2i and 2i + 1 of what was encoded. A pair is one row, so it always stays in one pass."""

    def __init__(self, encoded: Encoded, **options: Any) -> None:
        super().__init__(encoded, **options)
        self.costs = self.costs.reshape(-1, 2).sum(1)

    @cached_property
    def shared_fraction(self) -> float:
        return float(super()._by_prefix(np.arange(len(self.encoded)))[1].sum() / max(1, self.costs.sum()))

    def _by_prefix(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Passes are formed by the pairs' first texts. A batch shares the second ones' prefixes too."""
        return super()._by_prefix(2 * rows)

    def batch(self, rows: np.ndarray, device: torch.device | str) -> PackedBatch:
        texts = (2 * np.asarray(rows)[:, None] + np.arange(2)).ravel()
        batch = super().batch(texts, device)
        return replace(batch, rows=batch.rows[::2] // 2, row_index=batch.row_index[::2] // 2)


def upload(arrays: Mapping[str, np.ndarray], device: torch.device | str) -> dict[str, Tensor]:
    """Tensors on `device`. A GPU gets them in one copy from pinned memory, which the host does not wait for."""
    if torch.device(device).type == "cpu":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    return _send_together(arrays, device)


def _send_together(arrays: Mapping[str, np.ndarray], device: torch.device | str) -> dict[str, Tensor]:
    # Compiled kernels expect their inputs at multiples of 16 bytes.
    starts = np.cumsum([0, *(-(-array.nbytes // 16) * 16 for array in arrays.values())]).tolist()
    staging = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=torch.device(device).type == "cuda")
    memory = staging.numpy()
    for start, array in zip(starts, arrays.values(), strict=False):
        memory[start : start + array.nbytes] = array.ravel().view(np.uint8)
    sent = staging.to(device, non_blocking=True)
    typed = {dtype: sent.view(getattr(torch, dtype.name)) for dtype in {array.dtype for array in arrays.values()}}
    tensors = {}
    for start, (name, array) in zip(starts, arrays.items(), strict=False):
        flat = typed[array.dtype].narrow(0, start // array.itemsize, array.size)
        tensors[name] = flat if array.ndim == 1 else flat.view(array.shape)
    return tensors


def split_passes(rows: np.ndarray, costs: np.ndarray, budget: int, saved: np.ndarray | None = None) -> list[np.ndarray]:
    """Cut `rows`, in order, into the fewest passes of at most `budget` tokens. A longer text gets a pass to itself.

    `costs` is the whole table's, as `Batcher.costs`. Each of `rows` costs `saved` less unless it opens a pass.
    """
    saved = np.zeros(len(rows), dtype=np.int64) if saved is None else saved
    ends = (costs[rows] - saved).cumsum()
    passes, start = [], 0
    while start < len(rows):
        spent = ends[start - 1] if start else 0
        stop = max(start + 1, int(ends.searchsorted(spent + budget - saved[start], side="right")))
        passes.append(rows[start:stop])
        start = stop
    return passes
