"""Reductions over runs of adjacent items, such as the tokens of each text. None waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor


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
