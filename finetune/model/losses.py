"""Losses. Each is a module whose `forward(outputs, labels)` gives the loss of every cell; all are [texts, targets].

Empty labels, weights and averaging are the objective's job. Two things are optional: `scaling = "range"` asks for
labels from 0 to 1 and predicts through a sigmoid, and `finish(means: [targets])` turns each target's mean over the
whole step into its loss.
"""

from torch import Tensor, nn
from torch.nn import functional

from finetune.errors import UserError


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
        if type(beta) not in (int, float) or not 0 < beta < float("inf"):
            raise UserError(f"loss.beta is {beta!r}. Give a number above 0, or use loss=l1.")
        self.beta = float(beta)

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
