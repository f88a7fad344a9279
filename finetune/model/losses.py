"""Losses. Each is a module whose `forward(outputs, labels)` gives the loss of every cell; all are [texts, targets].

Empty labels, weights and averaging are the objective's job. The rest is optional:

- `scaling = "range"` asks for labels from 0 to 1, and predicts through a sigmoid.
- `finish(means: [targets])` turns each target's mean over the whole step into its loss. With `terms = n`, `forward`
  gives [texts, targets, n], and `finish` gets [targets, n].
- `prepare(labels)` is given the training rows' scaled labels, before the first step.
- `task` names the one task that a loss is for. Without it, that is regression and grades.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.errors import UserError
from finetune.metrics import MOST_LEVELS


class MSE(nn.Module):
    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(outputs, labels, reduction="none")


class L1(nn.Module):
    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.l1_loss(outputs, labels, reduction="none")


class SmoothL1(nn.Module):
    """Quadratic within `beta` standard deviations of the label, and linear beyond."""

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        self.beta = _positive("beta", beta, "Give a number above 0, or use loss=l1.")

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.smooth_l1_loss(outputs, labels, reduction="none", beta=self.beta)


class MCRMSE(MSE):
    """The mean of the targets' RMSEs over a step."""

    def finish(self, means: Tensor) -> Tensor:
        # The root's slope is infinite at zero.
        return means.clamp_min(1e-12).sqrt()


class BCE(nn.Module):
    """Binary cross-entropy against scores scaled to the training rows' range."""

    scaling = "range"

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")


class Huber(nn.Module):
    """Half the squared error within `delta` standard deviations of the label, and linear beyond."""

    def __init__(self, delta: float = 1.0) -> None:
        super().__init__()
        self.delta = _positive("delta", delta, "Give a number above 0, or use loss=l1.")

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.huber_loss(outputs, labels, reduction="none", delta=self.delta)


class Pearson(nn.Module):
    """One minus the correlation over a step, plus `mse` times the squared error, which keeps the targets' units."""

    terms = 6

    def __init__(self, mse: float = 0.1) -> None:
        super().__init__()
        self.mse = _positive("mse", mse, "Give a number above 0, or predictions would be in no units.")

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([torch.ones_like(labels), labels, outputs, labels**2, outputs**2, labels * outputs], -1)

    def finish(self, means: Tensor) -> Tensor:
        # The weighted means of the labels x, the outputs y and their products, each [targets].
        x, y, xx, yy, xy = (means[:, 1:] / means[:, :1].clamp_min(1e-12)).unbind(-1)
        # A new head's outputs hardly differ, and a step's labels may not at all. The floor keeps the slope bounded.
        spread = ((xx - x * x + 1e-3) * (yy - y * y + 1e-3)).sqrt()
        return 1 - (xy - x * y) / spread + self.mse * (xx + yy - 2 * xy)


class Ordinal(nn.Module):
    """Cross-entropy on the chance of lying above each boundary between two grades.

    That chance is sigmoid(sharpness x (output - boundary)), in standard deviations of the labels.
    """

    def __init__(self, sharpness: float = 2.5) -> None:
        super().__init__()
        self.sharpness = _positive("sharpness", sharpness, "Give a number above 0.")

    def prepare(self, labels: Tensor) -> None:
        levels = [np.unique(column[~np.isnan(column)]) for column in labels.cpu().numpy().T]
        if (most := max(map(len, levels))) > MOST_LEVELS:
            raise UserError(f"loss=ordinal needs grades, and a target has {most:,} different labels. Use loss=mse.")
        # Targets with fewer grades repeat their highest, which makes a boundary of no width.
        padded = labels.new_tensor(np.stack([np.pad(each, (0, most - len(each)), "edge") for each in levels]))
        self._lower, self._widths = padded[:, :-1], padded.diff()

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        # A pseudo-label between two grades is partly above their boundary.
        above = ((labels[..., None] - self._lower) / self._widths.clamp_min(1e-12)).clamp(0, 1)
        logits = self.sharpness * (outputs[..., None] - self._lower - self._widths / 2)
        return (functional.binary_cross_entropy_with_logits(logits, above, reduction="none") * self._widths).sum(-1)


class CrossEntropy(nn.Module):
    """A row's cells have its cross-entropy as their mean, so `loss.weights` weights the classes."""

    task = "classes"

    def __init__(self, smoothing: float = 0.0) -> None:
        super().__init__()
        if type(smoothing) not in (int, float) or not 0 <= smoothing < 1:
            raise UserError(f"loss.smoothing is {smoothing!r}. Give a number from 0 to below 1.")
        self.smoothing = float(smoothing)

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -(labels * ((1 - self.smoothing) * labels.shape[1]) + self.smoothing) * outputs.log_softmax(1)


class BradleyTerry(BCE):
    """The output is the first text's score minus the second's, and its sigmoid the chance that the first wins."""

    task = "comparisons"


class Margin(nn.Module):
    """Asks that the preferred text scores at least `margin` more. Its chances are not calibrated."""

    task = "comparisons"

    def __init__(self, margin: float = 1.0) -> None:
        super().__init__()
        self.margin = _positive("margin", margin, "Give a number above 0.")

    def forward(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return labels * (self.margin - outputs).relu() + (1 - labels) * (self.margin + outputs).relu()


def _positive(key: str, value: float, fix: str) -> float:
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise UserError(f"loss.{key} is {value!r}. {fix}")
    return float(value)
