"""Word embeddings that train only the rows that the data uses."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class UsedRows(nn.Module):
    """Stands in for a word embedding. With no weight decay the other rows would never move, so this is exact."""

    slots: Tensor
    used: Tensor

    def __init__(self, table: nn.Embedding, ids: np.ndarray) -> None:
        super().__init__()
        self.table = table.requires_grad_(False)
        present = np.bincount(ids, minlength=table.num_embeddings) > 0
        if table.padding_idx is not None:
            present[table.padding_idx] = False  # A dense table gives this row no gradient.
        device = table.weight.device
        self.register_buffer("used", torch.as_tensor(np.flatnonzero(present), device=device), persistent=False)
        slots = np.where(present, present.cumsum() - 1, -1)
        self.register_buffer("slots", torch.as_tensor(slots, device=device), persistent=False)
        self.rows = nn.Parameter(table.weight[self.used])

    def forward(self, ids: Tensor) -> Tensor:
        slot = self.slots[ids]
        trained = functional.embedding(slot.clamp(min=0), self.rows)
        if (scale := getattr(self.table, "embed_scale", None)) is not None:
            trained = trained * scale  # Gemma's table scales what it looks up.
        return torch.where((slot >= 0)[..., None], trained, self.table(ids))

    def full_table(self) -> Tensor:
        """A copy on the CPU, with the trained rows in place."""
        return self.table.weight.to("cpu", copy=True).index_copy_(0, self.used.cpu(), self.rows.detach().cpu())


def full_state(model: Any) -> dict[str, Tensor]:
    """A model's weights on the CPU under their stock names, whether or not it holds a `UsedRows`."""
    state = model.state_dict()
    for name, module in model.named_modules():
        if isinstance(module, UsedRows):
            del state[f"{name}.rows"], state[f"{name}.table.weight"]
            state[f"{name}.weight"] = module.full_table()
    return {name: each.to("cpu", copy=True) for name, each in state.items()}
