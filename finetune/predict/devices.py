"""Sharing one model's passes out over the visible GPUs."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.data.batch import Batcher, PackedBatch
from finetune.data.sharing import owners
from finetune.model.device import Compute, default_device
from finetune.model.inference import run_passes
from finetune.model.source import BackboneSource

# A further GPU repays loading a copy of the model when it gets this many tokens.
_TOKENS_A_DEVICE = 500_000


def devices() -> list[torch.device]:
    """Every visible GPU, unless this is one of several processes that each have their own."""
    if (device := default_device()).type == "cpu" or int(os.environ.get("WORLD_SIZE", "1")) > 1:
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
    tokens, rows = int(batcher.costs.sum()), np.arange(len(batcher.costs))
    count = max(1, min(len(computes), tokens // _TOKENS_A_DEVICE, len(rows)))
    functions = []
    for index in range(count):
        with _current(computes[index].device):
            functions.append(load(index, tokens // count))

    def run(index: int, rows: np.ndarray) -> np.ndarray:
        compute = computes[index]
        with _current(compute.device):
            return run_passes(functions[index], batcher, rows, compute, compute.inference_budget(source))

    if count == 1:
        return run(0, rows)
    owner = owners(batcher.costs, count)
    with ThreadPoolExecutor(count) as threads:
        shares = list(threads.map(run, range(count), [rows[owner == index] for index in range(count)]))
    result = np.empty((len(rows), *shares[0].shape[1:]), shares[0].dtype)
    for index, values in enumerate(shares):
        result[owner == index] = values
    return result


def _current(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
