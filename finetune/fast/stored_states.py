"""The output of frozen lower layers, computed once for every epoch and fold."""

import numpy as np
import psutil
import torch

from finetune.data.batch import Batcher, PackedBatch, ranges
from finetune.model.backbones.packed import Backbone, Stored
from finetune.runtime.device import Compute

_SHARE_OF_MEMORY = 0.3


def fits(batcher: Batcher, width: int, compute: Compute) -> bool:
    """Whether there is room for every token's states, in float32."""
    free = torch.cuda.mem_get_info(compute.device)[0] if compute.on_gpu else psutil.virtual_memory().available
    return bool(4 * width * batcher.costs.sum() <= _SHARE_OF_MEMORY * free)


class StoredStates:
    """All rows are computed up front and in one order, so that a resumed run holds the very same values."""

    def __init__(self, backbone: Backbone, layer: int, batcher: Batcher, compute: Compute, budget: int) -> None:
        self.layer = layer
        self._starts = np.concatenate([[0], batcher.costs.cumsum()])
        self._states = torch.empty(int(self._starts[-1]), backbone.source.width, device=compute.device)
        with torch.no_grad(), compute.autocast():
            for rows in batcher.passes(np.arange(len(batcher.costs)), budget):
                (states,) = backbone(batcher.batch(rows, compute.device), [layer])
                self._states[ranges(self._starts[rows], batcher.costs[rows])] = states.float()

    def of(self, batch: PackedBatch) -> Stored:
        """The states of `batch`'s tokens: `[tokens, width]`."""
        pieces = [self._states[self._starts[row] : self._starts[row + 1]] for row in batch.rows]
        return Stored(self.layer, torch.cat(pieces))
