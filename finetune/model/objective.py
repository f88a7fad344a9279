"""What a step minimises, cut into shares that add up to the same loss and gradient however the step is split."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.config.training import ArcFace, Loss
from finetune.data.batch import PackedBatch, upload
from finetune.errors import UserError, suggest
from finetune.model import losses
from finetune.model.head import Scaling
from finetune.model.plugins import build
from finetune.tasks import Task


class Totals(NamedTuple):
    """A whole step's count of labels [targets], and of rows that have an ArcFace class.

    Losses are divided by counts and never by the step's weights, which would cancel a lone text's weight.
    """

    labels: np.ndarray
    classes: int


class Objective(nn.Module):
    def __init__(self, loss: Loss, task: Task, pooled_width: int, classes: int | None = None) -> None:
        """`classes` is the number of distinct values in `loss.arcface.column`."""
        super().__init__()
        targets = task.outputs
        self.loss = build("loss", loss._target_, loss.options, targets=len(targets))
        _check_task(self.loss, task)
        self.scaling: Scaling = "none" if task.gives_chances else getattr(self.loss, "scaling", "standard")
        if self.scaling not in ("standard", "range") and not task.gives_chances:
            raise UserError(f'{type(self.loss).__name__}.scaling is "{self.scaling}". Use "standard" or "range".')
        # Whether a step of several passes must add up `errors` over all of them first.
        self.needs_errors = hasattr(self.loss, "finish")
        self.error_shape = (len(targets), *([self.loss.terms] if hasattr(self.loss, "terms") else []))
        self._arcface_share = share = loss.arcface.share
        weighted_names = getattr(task, "classes", None) or targets
        self._target_weights = target_weights(loss.weights, weighted_names) * (1 - share)
        self.arcface = ArcFaceLoss(loss.arcface, pooled_width, classes or loss.arcface.classes) if share else None

    def prepare(
        self,
        labels: np.ndarray,
        weights: np.ndarray | None,
        train_rows: np.ndarray,
        classes: np.ndarray | None,
        seed: int,
        device: torch.device | str,
    ) -> None:
        """Take the whole table's scaled `labels` [rows, targets] (NaN where empty), row weights and class codes."""
        self._labelled = ~np.isnan(labels)
        weights = np.ones(len(labels)) if weights is None else np.asarray(weights, dtype=np.float64)
        if not weights[train_rows].sum() > 0:
            raise UserError("Every training row of a fold has a weight of 0. Give some rows of data.weight more.")
        weights = weights / weights[train_rows].mean()
        cell_weights = self._labelled * weights[:, None] * (1 if self.needs_errors else self._target_weights)
        self._cells = torch.tensor(np.stack([np.nan_to_num(labels), cell_weights], 1), dtype=torch.float32).to(device)
        if hasattr(self.loss, "prepare"):
            self.loss.prepare(torch.tensor(labels[train_rows], dtype=torch.float32, device=device))
        self._classed = np.zeros(len(labels), dtype=bool)
        if self.arcface is not None:
            if classes is None:
                classes = cluster_labels(labels, train_rows, len(self.arcface.centres), seed)
            self._classed = classes >= 0
            self._classes = torch.tensor(classes.clip(0), dtype=torch.int64).to(device)
            self._class_weights = torch.tensor(self._classed * weights, dtype=torch.float32).to(device)

    def totals(self, step_rows: np.ndarray) -> Totals:
        return Totals(self._labelled[step_rows].sum(axis=0), int(self._classed[step_rows].sum()))

    def errors(self, outputs: Tensor, batch: PackedBatch) -> Tensor:
        """`error_shape`: this pass's weighted losses, summed over its texts."""
        labels, weights = self._cells.index_select(0, batch.row_index).unbind(1)
        cells = self.loss(outputs, labels)
        if cells.shape != (len(outputs), *self.error_shape):
            raise UserError(
                f"{type(self.loss).__name__} gave {list(cells.shape)} for outputs of {list(outputs.shape)}. "
                'A loss must return one value for each text and target, as with reduction="none".'
            )
        return (cells * (weights if cells.ndim == 2 else weights[..., None])).sum(0)

    def forward(
        self, outputs: Tensor, pooled: Tensor, batch: PackedBatch, totals: Totals, errors: Tensor | None = None
    ) -> Tensor:
        """This pass's share of the step's loss, from `outputs` [rows, targets] and `pooled` [rows, pooled_width].

        `errors` is the whole step's, or None if the pass is the whole step.
        """
        with torch.autocast(outputs.device.type, enabled=False):
            own = self.errors(outputs, batch)
            if self.needs_errors:
                loss = self._batch_level_share(own, batch, totals, errors)
            else:
                loss = own.sum() / max(int(totals.labels.sum()), 1)
            if self.arcface is not None:
                texts = self.arcface(pooled, self._classes.index_select(0, batch.row_index))
                weighted = texts.dot(self._class_weights.index_select(0, batch.row_index))
                loss = loss.add(weighted, alpha=self._arcface_share / max(totals.classes, 1))
        return loss

    def _batch_level_share(self, own: Tensor, batch: PackedBatch, totals: Totals, errors: Tensor | None) -> Tensor:
        present = totals.labels > 0
        host = np.stack([np.maximum(totals.labels, 1), self._target_weights * present / max(present.sum(), 1)])
        counts, weights = upload({"step": host.astype(np.float32)}, own.device)["step"]
        counts = counts if own.ndim == 1 else counts[:, None]
        if errors is None:
            return self.loss.finish(own / counts).dot(weights)
        # The step's loss, with only this pass's errors carrying a gradient. Its value is then cut to this pass's part.
        whole = self.loss.finish((errors.detach() + (own - own.detach())) / counts).dot(weights)
        part = self._labelled[batch.rows].sum() / max(totals.labels.sum(), 1)
        return whole - whole.detach() * float(1 - part)


def _check_task(loss: nn.Module, task: Task) -> None:
    """A user's own loss that names no task is taken at its word."""
    meant, name = getattr(loss, "task", None), type(loss).__name__
    if meant not in (None, task.name):
        raise UserError(f"The loss {name} is for task={meant}, and this is task={task.name}. Change one of the two.")
    if meant is None and task.gives_chances and type(loss).__module__ == losses.__name__:
        raise UserError(f"The loss {name} is for numbers and grades. Remove it: task={task.name} brings its own.")


def target_weights(weights: Sequence[float] | dict[str, float] | None, targets: Sequence[str]) -> np.ndarray:
    """`loss.weights` in the targets' order, with a mean of 1. A target that a mapping leaves out has a weight of 1."""
    if isinstance(weights, dict):
        for name in weights:
            if name not in targets:
                raise UserError(f'loss.weights: "{name}" is not a target or a class. {suggest(name, targets)}')
        weights = [weights.get(name, 1.0) for name in targets]
    values = np.ones(len(targets)) if weights is None else np.array(weights, dtype=np.float64)
    if len(values) != len(targets):
        raise UserError(f"loss.weights has {len(values)} values for {len(targets)} targets. Give one for each.")
    if not (np.isfinite(values).all() and values.min() >= 0 and values.sum() > 0):
        raise UserError(f"loss.weights is {values.tolist()}. Give numbers of 0 or more, with at least one above 0.")
    return values / values.mean()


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
