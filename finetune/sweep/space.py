"""The values that a sweep gives each swept key."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from finetune.errors import UserError

MOST_TRIALS = 10_000

Point = dict[str, str]
"""One trial's swept keys, with their values as they would be typed."""


@dataclass(frozen=True)
class Choices:
    values: tuple[str, ...]


@dataclass(frozen=True)
class Numbers:
    """From `low` to `high`, both included. Without a step, any number between them."""

    low: float
    high: float
    step: float | None = None
    log: bool = False
    whole: bool = False

    def typed(self, number: float) -> str:
        """A sampled number, with no more digits than it takes to tell it from its neighbours."""
        if self.whole:
            return str(round(number))
        if self.step or number in (self.low, self.high):
            return f"{number:.12g}"
        digits = 3 + math.ceil(math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low)))
        return f"{min(max(float(f'{number:.{max(digits, 4)}g}'), self.low), self.high):.12g}"


Space = Mapping[str, Choices | Numbers]


def grid(space: Space) -> list[Point]:
    """Every combination, with the last key changing fastest."""
    sizes = {key: _size(key, each) for key, each in space.items()}
    if (count := math.prod(sizes.values())) > MOST_TRIALS:
        raise UserError(
            f"This grid has {count:,} trials, and the limit is {MOST_TRIALS:,}. Give fewer values, or search them "
            "with hydra/sweeper=optuna."
        )
    columns = [
        each.values
        if isinstance(each, Choices)
        else [each.typed(each.low + index * (each.step or 0)) for index in range(sizes[key])]
        for key, each in space.items()
    ]
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*columns)]


def corners(space: Space) -> list[Point]:
    """A few points in which every choice and both ends of every range meet every value of each other key."""
    ends = {
        key: each.values if isinstance(each, Choices) else (each.typed(each.low), each.typed(each.high))
        for key, each in space.items()
    }
    first = {key: values[0] for key, values in ends.items()}
    points = [
        first | dict(zip(keys, values, strict=True))
        for keys in itertools.combinations(ends, min(2, len(ends)))
        for values in itertools.product(*(ends[key] for key in keys))
    ]
    return list({tuple(point.values()): point for point in points}.values())


def _size(key: str, values: Choices | Numbers) -> int:
    if isinstance(values, Choices):
        return len(values.values)
    if values.step is None:
        raise UserError(f"{key} is an interval, which a grid cannot list. Add hydra/sweeper=optuna, or use range().")
    return round((values.high - values.low) / values.step) + 1
