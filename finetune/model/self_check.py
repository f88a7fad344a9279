"""A fast path proves itself against the plain one before it is used."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from finetune.console import say

# Two right paths differ by their roundings, and a wrong one by about the size of the values.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


def worst_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error among pairs of tensors. NaN counts as infinite."""
    gaps = torch.stack([(a.float() - b.float()).norm() for a, b in zip(found, expected, strict=True)])
    sizes = torch.stack([each.float().norm() for each in expected])
    # A gradient that all but vanishes holds only rounding noise, so it is judged against the usual size.
    errors = gaps / sizes.clamp(min=0.1 * sizes.median() + 1e-12)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


def try_path(
    name: str, owner: object, attribute: str, fast: object, sample: Callable[[], Sequence[Tensor]], dtype: torch.dtype
) -> bool:
    """Set `owner.attribute` to `fast`, and keep that only if `sample()` gives what it gave before."""
    plain = getattr(owner, attribute)
    try:
        expected = sample()
        setattr(owner, attribute, fast)
        error = worst_error(sample(), expected)
        if error <= _TOLERANCE[dtype]:
            return True
        reason = f"its results differ from the plain path's by {error:.1%}"
    except Exception as failure:  # A compiler, a driver or a kernel may fail in any way.
        reason = f"it raised {type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
    setattr(owner, attribute, plain)
    say(f"Not using {name}: {reason}", every_process=True)
    return False
