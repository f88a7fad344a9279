"""ArcFace (Deng et al. 2019) as an auxiliary loss: it draws the pooled vectors of one score class together."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.config.train import ArcFace


class ArcFaceLoss(nn.Module):
    def __init__(self, settings: ArcFace, width: int, classes: int) -> None:
        super().__init__()
        self.settings = settings
        self.centres = nn.Parameter(nn.init.xavier_uniform_(torch.empty(classes, width)))

    def forward(self, pooled: Tensor, classes: Tensor) -> Tensor:
        """`pooled`: [texts, width]; `classes`: [texts]. Gives each text's loss."""
        margin = self.settings.margin
        cosines = functional.linear(functional.normalize(pooled), functional.normalize(self.centres))
        own = cosines.gather(1, classes[:, None])
        widened = (own.clamp(-1 + 1e-6, 1 - 1e-6).acos() + margin).cos()
        # Past an angle of pi the cosine rises again, which would reward moving away from the class.
        widened = torch.where(own > -math.cos(margin), widened, own - margin * math.sin(margin))
        logits = cosines.scatter(1, classes[:, None], widened) * self.settings.scale
        return functional.cross_entropy(logits, classes, reduction="none", label_smoothing=self.settings.smoothing)


def cluster_labels(labels: np.ndarray, train_rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A class for each labelled training row, by k-means over its targets. Other rows get -1."""
    classes = np.full(len(labels), -1)
    rows = train_rows[~np.isnan(labels[train_rows]).all(axis=1)]
    known = np.ma.masked_invalid(labels[rows])
    points = (known - known.mean(axis=0)).filled(0)
    distinct, which, repeats = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    if len(distinct) > count:
        from sklearn.cluster import KMeans
        from threadpoolctl import threadpool_limits

        # Threads add up in any order, and every process and resumed run must find the same classes.
        with threadpool_limits(1):
            which = KMeans(count, random_state=seed % 2**32).fit_predict(distinct, sample_weight=repeats)[which]
    classes[rows] = which
    return classes
