"""Between a model's outputs and the targets' own units.

Exported models carry a copy of this file, so it imports nothing from finetune.
"""

import numpy as np
import torch
from torch import Tensor, nn


class TargetScaling(nn.Module):
    target_shift: Tensor
    target_scale: Tensor
    target_start: Tensor
    squashed: Tensor

    def __init__(self, outputs: int, chooses: bool = False) -> None:
        """With `chooses`, the outputs are the logits of one choice among classes."""
        super().__init__()
        self.chooses = chooses
        self.register_buffer("target_shift", torch.zeros(outputs, dtype=torch.float64))
        self.register_buffer("target_scale", torch.ones(outputs, dtype=torch.float64))
        self.register_buffer("target_start", torch.zeros(outputs))
        self.register_buffer("squashed", torch.tensor(False))

    def scale_labels(self, labels: np.ndarray) -> np.ndarray:
        """Labels on the scale that the loss sees. NaN stays NaN."""
        shift, scale = self.target_shift.cpu().numpy(), self.target_scale.cpu().numpy()
        scaled = (labels - shift) / np.where(scale > 0, scale, np.inf)
        return np.where(scale > 0, scaled.clip(0, 1), scaled + 0.5) if self.squashed else scaled

    def to_units(self, outputs: Tensor) -> Tensor:
        """Outputs as predictions in the targets' own units, in the buffers' precision."""
        outputs = outputs.to(self.target_shift.dtype)
        if self.chooses:
            return outputs.softmax(-1)
        return self.target_shift.addcmul(torch.where(self.squashed, outputs.sigmoid(), outputs), self.target_scale)

    def stock_step(self) -> tuple[Tensor, Tensor, str] | None:
        """`to_units` as stock transformers can do it, if at all: a factor, an offset and then a `problem_type`."""
        if self.chooses:
            return self.target_scale, self.target_shift, "single_label_classification"
        if not self.squashed:
            return self.target_scale, self.target_shift, "regression"
        plain = (self.target_shift == 0).all() and (self.target_scale == 1).all()
        return (self.target_scale, self.target_shift, "multi_label_classification") if plain else None
