"""Weights that stand in for the trained ones for a while: their moving average, or an adversary's."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from finetune.config.train import Perturbation


@contextmanager
def swapped(weights: Tensor, other: Tensor | None) -> Iterator[None]:
    """Hold `other` in `weights`, then put back exactly what was there. With None, nothing changes."""
    if other is None:
        yield
        return
    before = weights.clone()
    weights.copy_(other)
    try:
        yield
    finally:
        weights.copy_(before)


def update_average(average: Tensor, weights: Tensor, decay: float, step: int) -> None:
    # Early on the average is kept short, or a short run would end near its starting weights.
    average.lerp_(weights, 1 - min(decay, (1 + step) / (10 + step)))


@torch.no_grad()
def perturb(matrices: list[torch.nn.Parameter], settings: Perturbation) -> None:
    """Move each matrix up its gradient by `rate` times its norm, and no weight by more than `bound` times its size."""
    gradients = [each.grad for each in matrices if each.grad is not None]
    sizes, slopes = torch.stack(torch._foreach_norm(matrices)), torch.stack(torch._foreach_norm(gradients))  # type: ignore[arg-type]
    scales = settings.rate * sizes / slopes
    for matrix, gradient, scale in zip(matrices, gradients, scales, strict=True):
        limit = matrix.abs() * settings.bound
        # A zero gradient, or one that overflowed fp16, moves nothing.
        matrix.add_((gradient * scale).nan_to_num_(0.0, 0.0, 0.0).clamp_(-limit, limit))
