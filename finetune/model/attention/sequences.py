"""The attention sequences of one pass, as the plain and the fused attention each need them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.data.batch import upload

# One more attention call costs about as much as this many query-key pairs of padding.
CALL_COST = {"cpu": 4_000, "cuda": 1_000_000}


def in_compute_precision(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Rotary positions, biases and 4-bit layers give float32 under autocast, which the fused kernels do not take."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    return tuple(each.to(torch.get_autocast_dtype(device)) for each in tensors)


def for_each_head(states: Tensor, heads: int) -> Tensor:
    """Grouped keys or values, from `[tokens, groups, size]` to `[tokens, heads, size]`."""
    return states if states.shape[1] == heads else states.repeat_interleave(heads // states.shape[1], 1)


class Group(NamedTuple):
    """Sequences of similar length that share a plain attention call. `real`: `[count, 1, 1, length]` or None."""

    size: int
    length: int
    real: Tensor | None


class Sequences:
    """`bounds`: `[sequences + 1]`, on the device. With `fused`, attention reads nothing but tensors from here."""

    def __init__(self, bounds: Tensor, lengths: Sequence[int], fused: bool) -> None:
        self.bounds, self.lengths, self.fused = bounds, lengths, fused
        # The longest length travels as a shape: the compiler would specialise on an integer.
        self.longest = bounds.new_empty(max(2, *lengths), 0)

    @cached_property
    def _layout(self) -> tuple[list[Group], Tensor | None, Tensor | None]:
        """The groups, the token in each padded slot, and each token's slot. No indices if nothing is padded."""
        device, lengths = self.bounds.device, np.array(self.lengths)
        members: list[list[int]] = []
        waste = 0
        for index in np.argsort(-lengths, kind="stable").tolist():
            if members:
                waste += self.lengths[members[-1][0]] ** 2 - self.lengths[index] ** 2
            if not members or waste > CALL_COST[device.type]:
                members.append([])
                waste = 0
            members[-1].append(index)
        if len(members) == len(lengths):
            return [Group(1, length, None) for length in self.lengths], None, None

        def send(array: np.ndarray) -> Tensor:
            return upload({"array": array}, device)["array"]

        starts = np.array([0, *accumulate(self.lengths)])
        groups, tokens, reals = [], [], []
        for group in members:
            place = np.arange(lengths[group[0]])
            real = place < lengths[group, None]
            groups.append(Group(len(group), len(place), None if real.all() else send(real[:, None, None])))
            tokens.append((starts[group, None] + place * real).ravel())
            reals.append(real.ravel())
        token, filled = np.concatenate(tokens), np.flatnonzero(np.concatenate(reals))
        slot = np.empty_like(filled)
        slot[token[filled]] = filled
        return groups, send(token), send(slot)

    def by_group(self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Apply `attend(query, key, value, real)`, on `[count, heads, length, size]`, to `[tokens, heads, size]`."""
        groups, token, slot = self._layout
        sizes = [group.size * group.length for group in groups]
        pieces = [(each if token is None else each.index_select(0, token)).split(sizes) for each in (query, key, value)]
        outputs = [
            attend(*(each.unflatten(0, (size, length)).transpose(1, 2) for each in inputs), real)
            .transpose(1, 2)
            .flatten(0, 1)
            for (size, length, real), *inputs in zip(groups, *pieces, strict=True)
        ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if slot is None else output.index_select(0, slot)
