"""The one loop that applies a model without gradients."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from finetune.data.batch import Batcher, PackedBatch, split_passes
from finetune.errors import UserError
from finetune.model.device import Compute

# Results wait on the device until they hold this many numbers, so that the host can run ahead of it.
_HELD = 2**24


def run_passes(
    function: Callable[[PackedBatch], Tensor], batcher: Batcher, rows: np.ndarray, compute: Compute, budget: int
) -> np.ndarray:
    """`function`'s rows for each of `rows`, in that order. There must be at least one."""
    # Texts of similar length share plain attention calls.
    order = np.argsort(-batcher.costs[rows], kind="stable")
    passes = deque(split_passes(rows[order], batcher.costs, budget))
    result: np.ndarray | None = None
    held: list[Tensor] = []
    done = size = 0
    with torch.no_grad(), compute.autocast():
        while passes:
            part = passes.popleft()
            try:
                held.append(function(batcher.batch(part, compute.device)))
            except torch.OutOfMemoryError:
                if len(part) == 1:
                    raise UserError(
                        f"One text of {batcher.costs[part[0]]:,} tokens does not fit in the GPU's memory. "
                        "Lower the maximum length, or free the GPU."
                    ) from None
                budget = int(batcher.costs[part].sum()) // 2
                passes = deque(split_passes(np.concatenate([part, *passes]), batcher.costs, budget))
                continue
            size += held[-1].numel()
            if size >= _HELD or not passes:
                block = torch.cat(held).cpu()
                values = (block.float() if block.dtype == torch.bfloat16 else block).numpy()
                if result is None:
                    result = np.empty((len(rows), *values.shape[1:]), values.dtype)
                result[order[done : done + len(values)]] = values
                held, done, size = [], done + len(values), 0
    assert result is not None
    return result
