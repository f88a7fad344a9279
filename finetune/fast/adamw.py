"""AdamW for every parameter group in one launch, which also unscales, clips and zeroes the gradient.

The update is bound by memory traffic. This reads and writes each tensor once, and its cost on the host does not grow
with the groups that layer-wise rates make.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _adamw(  # type: ignore[no-untyped-def]
    weights, gradient, mean, square, settings, updates, divisor, skip, rate, halves,
    BETA1: tl.constexpr, BETA2: tl.constexpr, LOG1: tl.constexpr, LOG2: tl.constexpr,
    EPSILON: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64)
    at = block * BLOCK + tl.arange(0, BLOCK)
    if tl.load(skip) == 0:
        lr = tl.load(settings + 2 * block) * rate
        decay = tl.load(settings + 2 * block + 1)
        count = tl.load(updates) + 1
        slope = tl.load(gradient + at) * (1 / tl.load(divisor))
        first = tl.load(mean + at) * BETA1 + slope * (1 - BETA1)
        second = tl.load(square + at) * BETA2 + slope * slope * (1 - BETA2)
        stride = lr / (1 - tl.exp(count * LOG1))
        spread = tl.sqrt(second) * tl.rsqrt(1 - tl.exp(count * LOG2)) + EPSILON
        moved = tl.load(weights + at) * (1 - lr * decay) - stride * first / spread
        tl.store(weights + at, moved)
        if halves is not None:
            tl.store(halves + at, moved.to(halves.dtype.element_ty))
        tl.store(mean + at, first)
        tl.store(square + at, second)
    tl.store(gradient + at, 0.0)


def update(
    state: tuple[Tensor, ...],
    settings: Tensor,
    updates: Tensor,
    divisor: Tensor,
    skip: Tensor,
    rate: float,
    halves: Tensor | None,
    constants: dict[str, float],
) -> None:
    """`state`: the flat weights, gradient, mean and square. `settings`: [blocks, 2], each one's rate and decay.

    `halves` gets the new weights too, rounded to its type.
    """
    _adamw[(len(settings),)](*state, settings, updates, divisor, skip, float(rate), halves, **constants, num_warps=8)
