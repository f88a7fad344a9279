"""One MLP scores each candidate span against a mention. The prediction is softmax(scores, 0)."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from finetune.config.probes import MLP
from finetune.errors import UserError
from finetune.probes.ridge import Features, Labels
from finetune.probes.stored_heads import Arrays, chunks
from finetune.runtime.device import default_device

_NUMERIC_WIDTH = 32


class Scorer(nn.Module):
    """`stored_heads.py` applies the state dict by these layers' names."""

    def __init__(self, columns: int, numeric: int, settings: MLP) -> None:
        super().__init__()
        sizes = [columns - numeric + _NUMERIC_WIDTH, *settings.hidden]
        self.numeric = nn.Linear(numeric, _NUMERIC_WIDTH)
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.score = nn.Linear(sizes[-1], 1)
        self.dropout = settings.dropout

    def forward(self, columns: Tensor) -> Tensor:
        """columns: [rows, candidates, columns] -> log probabilities [rows, candidates + 1], "none of them" last."""
        split = -self.numeric.in_features
        hidden = torch.cat([self._drop(columns[..., :split]), self.numeric(columns[..., split:]).relu()], dim=-1)
        for layer in self.hidden:
            hidden = self._drop(layer(hidden).relu())
        return nn.functional.pad(self.score(hidden)[..., 0], (0, 1)).log_softmax(dim=1)

    def _drop(self, values: Tensor) -> Tensor:
        """Dropout with one mask for a row's candidates. Drawing masks is most of a step's time on a CPU."""
        if not (self.training and self.dropout):
            return values
        return values * torch.rand_like(values[:, :1]).ge_(self.dropout).div_(1 - self.dropout)

    def optimizer(self, settings: MLP) -> torch.optim.Optimizer:
        """Adam with an L2 penalty on the weights that read the embeddings. AdamW's decay left them overconfident."""
        penalised = [layer.weight for layer in (*self.hidden, self.score)]
        free = [each for each in self.parameters() if all(each is not weight for weight in penalised)]
        groups: list[dict] = [{"params": penalised, "weight_decay": settings.weight_decay}, {"params": free}]
        return torch.optim.Adam(groups, settings.lr, fused=True)


def cross_entropy(log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """Each row's loss. What its labels leave over goes to "none of them" and its unlabelled candidates together."""
    known = labels.nan_to_num()
    undecided = nn.functional.pad(labels.isnan(), (0, 1), value=True)
    rest = log_probabilities.masked_fill(~undecided, -math.inf).logsumexp(dim=1)
    return -(known * log_probabilities[:, :-1]).sum(dim=1) - (1 - known.sum(dim=1)) * rest


def fit_span_mlp(
    features: Features, numeric: int, labels: Labels, settings: MLP, random: np.random.Generator
) -> Arrays:
    device = default_device()
    columns = torch.cat([torch.from_numpy(features(rows)).float() for rows in chunks(np.arange(len(labels)))])
    values, weights = torch.tensor(labels.values).float(), torch.tensor(labels.weights).float()
    steps = [
        rows for _ in range(settings.epochs) for rows in chunks(random.permutation(len(labels)), settings.batch_size)
    ]
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(int(random.integers(2**63)))
        scorer = Scorer(columns.shape[2], numeric, settings).to(device)
        optimizer = scorer.optimizer(settings)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
        for rows in steps:
            losses = cross_entropy(scorer(columns[rows].to(device)), values[rows].to(device))
            (losses @ weights[rows].to(device) / min(settings.batch_size, len(labels))).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    arrays = {name: tensor.cpu().numpy() for name, tensor in scorer.state_dict().items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise UserError("The span MLP's weights are no longer finite. Lower head.mlp.lr.")
    return arrays
