"""Overlapping windows over texts that are longer than a backbone's position limit."""

from dataclasses import dataclass

import numpy as np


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
