"""The token budget: the most tokens that one training pass may hold."""

from collections.abc import Callable

import numpy as np
import psutil
import torch

from finetune.data.batch import split_passes
from finetune.model.device import LARGEST_PASS, Compute
from finetune.model.source import BackboneSource

# What is left over covers fragmentation and the passes that evaluate.
_SHARE_OF_MEMORY = 0.7


def cpu_budget(source: BackboneSource, longest: int, parameters: int) -> int:
    """From arithmetic, since a CPU that runs out of memory is killed. It uses total memory, so that it repeats."""
    heads = getattr(source.config, "num_attention_heads", 1)
    per_token = 4 * source.depth * (24 * source.width + heads * (longest + 1024))
    spare = _SHARE_OF_MEMORY * psutil.virtual_memory().total - 20 * parameters
    return int(np.clip(spare / per_token, 1, LARGEST_PASS["cpu"]))


def gpu_budget(run_pass: Callable[[np.ndarray], None], costs: np.ndarray, compute: Compute) -> int:
    """From the memory that a pass over the longest texts really takes. Raises if even that does not fit."""
    longest_first = np.argsort(-costs, kind="stable")[:512]
    rows = split_passes(longest_first, costs, 2048)[0]
    device = compute.device
    held = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        run_pass(rows)
    except torch.OutOfMemoryError:
        if len(rows) == 1:
            raise
        return int(costs[rows[0]])
    per_token = (torch.cuda.max_memory_allocated(device) - held) / costs[rows].sum()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    spare = min(free, torch.cuda.get_per_process_memory_fraction(device) * total - held)
    return int(np.clip(_SHARE_OF_MEMORY * spare / per_token, 1, LARGEST_PASS["cuda"]))
