"""The one loop that applies a model without gradients, over all the visible GPUs."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.batch import Batcher, PackedBatch
from finetune.errors import GpuFull
from finetune.launcher import process_count
from finetune.model.backbones.source import BackboneSource
from finetune.runtime.device import Compute, default_device
from finetune.runtime.processes import owners

# Results wait on the device until they hold this many numbers, so that the host can run ahead of it.
_HELD = 2**24

# A further GPU repays loading a copy of the model when it gets this many tokens.
_TOKENS_A_DEVICE = 500_000


def run_passes(
    function: Callable[[PackedBatch], Tensor], batcher: Batcher, rows: np.ndarray, compute: Compute, budget: int
) -> np.ndarray:
    """`function`'s rows for each of `rows`, in that order. There must be at least one."""
    order = batcher.order(rows)
    passes = deque(batcher.passes(rows[order], budget))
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
                    raise GpuFull(
                        f"One text of {batcher.costs[part[0]]:,} tokens does not fit in the GPU's memory. "
                        "Lower the maximum length, or free the GPU."
                    ) from None
                budget = min(budget, int(batcher.costs[part].sum())) // 2
                passes = deque(batcher.passes(np.concatenate([part, *passes]), budget))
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


def devices() -> list[torch.device]:
    """Every visible GPU, unless this is one of several processes that each have their own."""
    if (device := default_device()).type == "cpu" or process_count() > 1:
        return [device]
    others = [index for index in range(torch.cuda.device_count()) if index != device.index]
    return [device, *(torch.device("cuda", index) for index in others)]


def computes_for(precision: str, fast: str) -> list[Compute]:
    """One for each device, in a run's own precision unless the device would be slow in it or may lack it."""
    return [
        Compute("auto" if precision == ("fp16" if device.type == "cpu" else "bf16") else precision, fast, device)
        for device in devices()
    ]


def spread_passes(
    load: Callable[[int, int], Callable[[PackedBatch], Tensor]],
    batcher: Batcher,
    computes: Sequence[Compute],
    source: BackboneSource,
) -> np.ndarray:
    """`run_passes` over all rows. `load(index, tokens)` readies the function for that many on `computes[index]`."""
    fresh = ~batcher.repeats()
    tokens, rows = int(batcher.costs[fresh].sum()), np.flatnonzero(fresh)
    count = max(1, min(len(computes), tokens // _TOKENS_A_DEVICE, len(rows)))
    functions = []
    for index in range(count):
        with _current(computes[index].device):
            functions.append(load(index, tokens // count))

    def run(index: int, rows: np.ndarray) -> np.ndarray:
        compute = computes[index]
        with _current(compute.device):
            return run_passes(functions[index], batcher, rows, compute, compute.inference_budget(source.width))

    if count == 1:
        result = run(0, rows)
    else:
        owner = owners(batcher.costs[rows], count)
        with ThreadPoolExecutor(count) as threads:
            shares = list(threads.map(run, range(count), [rows[owner == index] for index in range(count)]))
        result = np.empty((len(rows), *shares[0].shape[1:]), shares[0].dtype)
        for index, values in enumerate(shares):
            result[owner == index] = values
    return result if len(rows) == len(fresh) else result[fresh.cumsum() - 1]


def _current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
