"""One regressor, optimizer and set of fast paths, which every fold of a run reuses."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.config.train import TrainConfig
from finetune.data.batch import Batcher, PackedBatch
from finetune.model.device import Compute
from finetune.model.fast import capture_graphs, speed_up
from finetune.model.inference import run_passes
from finetune.model.objective import Objective
from finetune.model.packed import PackedBackbone
from finetune.model.processes import Processes
from finetune.model.regressor import Regressor, new_head
from finetune.model.source import BackboneSource
from finetune.training import stored_states
from finetune.training.budget import cpu_budget, gpu_budget
from finetune.training.optimizer import Optimizer
from finetune.training.step import Gradients
from finetune.training.stored_states import StoredStates
from finetune.training.trainable import choose_trainable, frozen_depth, matrices, parameter_groups, reinitialise
from finetune.training.weight_changes import perturb, update_average


@dataclass
class Labels:
    """What one model learns. Arrays cover all of the batcher's rows, and scaling is fitted on `rows`."""

    rows: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    features: np.ndarray | None = None
    classes: np.ndarray | None = None


class Start(NamedTuple):
    """A model folder to begin from, and whether its head suits this run."""

    folder: Path
    with_head: bool


class Engine:
    """`planned_tokens`, over all epochs and folds, decides which fast paths repay their start-up.

    With `start`, `source` is that folder's backbone.
    `classes` counts the values of `loss.arcface.column`.
    """

    def __init__(
        self,
        config: TrainConfig,
        source: BackboneSource,
        batcher: Batcher,
        compute: Compute,
        processes: Processes,
        planned_tokens: int,
        start: Start | None = None,
        classes: int | None = None,
    ) -> None:
        self.config, self.source, self.batcher = config, source, batcher
        self.compute, self.processes = compute, processes
        self.regressor = Regressor(config, source, compute, training=True)
        backbone, head = self.regressor.backbone, self.regressor.head
        self._start = start
        if start:
            self.regressor.load(start.folder, start.with_head)
        choose_trainable(backbone, config.model, max(head.layers), batcher.encoded.ids)
        self._new_objective = partial(Objective, config.loss, config.data.targets, head.pooled_width, classes=classes)
        self.objective = self._new_objective().to(compute.device)
        groups = parameter_groups(backbone, [head, self.objective], config.train)
        self.optimizer = Optimizer(groups, config.train.clip_norm, compute)
        self._initial = self.optimizer.weights.to("cpu", copy=True)
        self.average = torch.empty_like(self.optimizer.weights) if config.train.ema else None
        self._matrices = matrices(backbone, (each for group in groups for each in group.parameters))

        self.gradients = Gradients(self.regressor, self.objective, self.optimizer, batcher, compute, processes)
        if config.model.gradient_checkpointing:
            self.gradients.use_checkpointing()
        self._stored: dict[Batcher, StoredStates | None] = {}
        self.fast_paths = self._speed_up(planned_tokens // processes.count)

    def _speed_up(self, planned_tokens: int) -> list[str]:
        backbone, costs, settings = self.regressor.backbone, self.batcher.costs, self.config.train
        start = self._storable_layer() or 0
        typical = int(costs.mean() * max(1, settings.batch_size / self.processes.count))
        paths = speed_up(backbone, self.compute, planned_tokens, min(typical, settings.token_budget or typical), start)
        self.gradients.stored = self._stored_states(self.batcher)
        self.gradients.budget = settings.token_budget or self._choose_budget()
        if self.gradients.stored:
            paths.append(f"stored states of layer {start}")
        layers = self.regressor.head.layers
        start = start if self.gradients.stored else 0
        # Frozen layers that run in every pass would get a needless backward pass inside a graph.
        graphable = self.gradients.stored or not self.config.model.freeze_layers
        if isinstance(backbone, PackedBackbone) and backbone.fused and graphable and not backbone.checkpointing:
            fullest = int(np.sort(costs)[-settings.batch_size :].sum())
            longest = min(int(costs.max()), self.source.position_limit or int(costs.max()))
            tokens = min(fullest, max(self.gradients.budget, int(costs.max())))
            sequences = min(tokens, settings.batch_size * (int(costs.max() - 1) // longest + 1))
            if max(layers) > start and capture_graphs(
                backbone, self.compute, start, layers, (tokens, sequences, longest)
            ):
                paths.append("CUDA graphs")
        return [*paths, *(["fused optimizer"] if self.optimizer.fuse(self.compute) else [])]

    def _choose_budget(self) -> int:
        costs = self.batcher.costs
        if not self.compute.on_gpu:
            return cpu_budget(self.source, int(costs.max()), len(self.optimizer.weights))
        measure = partial(gpu_budget, self.gradients.rehearse, costs, self.compute)
        return self.gradients.within_memory(measure, costs.argmax(axis=0, keepdims=True))

    def _storable_layer(self) -> int | None:
        """The highest layer whose output is the same in every pass, and from which the head's layers follow."""
        backbone = self.regressor.backbone
        if self.config.fast == "off" or self.config.model.dropout or not isinstance(backbone, PackedBackbone):
            return None
        return min(frozen_depth(backbone) or 0, *self.regressor.head.layers) or None

    def _stored_states(self, batcher: Batcher) -> StoredStates | None:
        if batcher not in self._stored:
            layer, budget = self._storable_layer(), self.compute.inference_budget(self.source)
            self._stored[batcher] = None
            if layer and stored_states.fits(batcher, self.source.width, self.compute):
                self._stored[batcher] = StoredStates(self.regressor.backbone, layer, batcher, self.compute, budget)
        return self._stored[batcher]

    def begin(self, labels: Labels, seed: tuple[int, ...]) -> None:
        """Start a model: the first weights are copied into the same tensors, and fresh ones drawn from `seed`."""
        head, rows = self.regressor.head, labels.rows
        self.optimizer.weights.copy_(self._initial)
        self.optimizer.reset()
        self.compute.seed(*seed)
        if not (self._start and self._start.with_head):
            head.load_state_dict(new_head(self.config, self.source).state_dict())
        if self.regressor.lora and not self._start:
            self.regressor.lora.reset()
        self.objective.load_state_dict(self._new_objective().state_dict())
        reinitialise(self.regressor.backbone, self.config.model.reinit_layers)
        self.processes.copy_from_main(self.optimizer.weights)  # Unlike cards may draw unlike numbers.
        if self.average is not None:
            self.average.copy_(self.optimizer.weights)

        head.fit_scaling(
            labels.values[rows], None if labels.features is None else labels.features[rows], self.objective.scaling
        )
        scaled = head.scale_labels(labels.values)
        self.objective.prepare(scaled, labels.weights, rows, labels.classes, self.config.seed, self.compute.device)
        self._seed = seed

    def step(self, rows: np.ndarray, index: int, rate: float = 1.0, adversarial: bool = False) -> Tensor:
        """Update the weights from `rows`, at `rate` times the peak rates. Returns the loss, still on the device."""
        optimizer, seed = self.optimizer, (*self._seed, index)
        self.gradients(rows, seed)
        if adversarial:
            weights, loss = optimizer.weights.clone(), optimizer.loss.clone()
            perturb(self._matrices, self.config.train.awp)
            optimizer.sums.zero_()
            self.gradients(rows, seed)
            optimizer.weights.copy_(weights)
            optimizer.loss.copy_(loss)
        loss = optimizer.step(rate)
        if self.average is not None and self.config.train.ema:
            update_average(self.average, optimizer.weights, self.config.train.ema, index)
        return loss

    def predict(self, batcher: Batcher, rows: np.ndarray) -> np.ndarray:
        """`[rows, targets]` from the weights as they stand, shared out between the processes."""
        result = np.empty((len(batcher.costs), len(self.config.data.targets)))
        mine = self.processes.share(rows, batcher.costs)
        found = result[mine]
        if len(mine):
            self.regressor.eval()
            stored, budget = self._stored_states(batcher), self.compute.inference_budget(self.source)

            def predict(batch: PackedBatch) -> Tensor:
                return self.regressor.predict(batch, stored.of(batch) if stored else None)

            found = run_passes(predict, batcher, mine, self.compute, self.config.train.token_budget or budget)
            self.regressor.train()
        for theirs, values in self.processes.gather((mine, found)):
            result[theirs] = values
        return result[rows]
