"""A training step: its rows to gradients, over as many passes and processes as it takes, and then an update.

One regressor, optimizer and set of fast paths serve every fold of a run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor

from finetune.config.training import TrainConfig
from finetune.console import say
from finetune.data.batch import Batcher, PackedBatch, split_passes
from finetune.errors import UserError
from finetune.fast import stored_states
from finetune.fast.paths import capture_graphs, speed_up, use_half_weights
from finetune.fast.sharing import share_prefixes, tokens_to_capture
from finetune.fast.stored_states import StoredStates
from finetune.inference.passes import run_passes
from finetune.model.backbones.packed import PackedBackbone
from finetune.model.backbones.source import BackboneSource
from finetune.model.objective import Objective, Totals
from finetune.model.regressor import Regressor, new_head
from finetune.runtime.device import LARGEST_PASS, Compute
from finetune.runtime.processes import Processes
from finetune.tasks import Task
from finetune.training.optimizer import Optimizer
from finetune.training.trainable import choose_trainable, frozen_depth, matrices, parameter_groups, reinitialise

T = TypeVar("T")

# What is left over covers fragmentation and the passes that evaluate.
_SHARE_OF_MEMORY = 0.7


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
        task: Task,
        source: BackboneSource,
        batcher: Batcher,
        compute: Compute,
        processes: Processes,
        planned_tokens: int,
        start: Start | None = None,
        classes: int | None = None,
    ) -> None:
        self.config, self.task, self.source, self.batcher = config, task, source, batcher
        self.compute, self.processes = compute, processes
        self.regressor = Regressor(config, source, compute, task, training=True)
        backbone, head = self.regressor.backbone, self.regressor.head
        self._has_dropout = bool(config.model.dropout or config.model.attention_dropout or config.adapter.dropout)
        if isinstance(backbone, PackedBackbone):
            backbone.has_dropout = self._has_dropout
        self._start = start
        if start:
            self.regressor.load(start.folder, start.with_head)
        choose_trainable(backbone, config.model, max(head.layers), batcher.encoded.ids)
        self._new_objective = partial(Objective, config.loss, task, head.pooled_width, classes=classes)
        self.objective = self._new_objective().to(compute.device)
        groups = parameter_groups(backbone, [head, self.objective], config.train)
        self.optimizer = Optimizer(groups, config.train.clip_norm, compute, config.train.ema)
        self._matrices = matrices(backbone, (each for group in groups for each in group.parameters))

        self.gradients = Gradients(self.regressor, self.objective, self.optimizer, batcher, compute, processes)
        if config.model.gradient_checkpointing:
            self.gradients.use_checkpointing()
        self._stored: dict[Batcher, StoredStates | None] = {}
        self.fast_paths = self._speed_up(planned_tokens // processes.count)

    def _speed_up(self, planned_tokens: int) -> list[str]:
        """Turn on the fast paths that suit this job, and set the token budget. Returns the paths' names."""
        backbone, costs, settings = self.regressor.backbone, self.batcher.costs, self.config.train
        start = self._storable_layer() or 0
        typical = int(costs.mean() * max(1, settings.batch_size / self.processes.count))
        typical = min(typical, settings.token_budget or typical)
        paths = self._use_half_weights() + speed_up(backbone, self.compute, planned_tokens, typical, start)
        layers = self.regressor.head.layers
        paths += self._share_prefixes(self.batcher, start)
        self.gradients.stored = self._stored_states(self.batcher)
        self.gradients.budget = settings.token_budget or self._choose_budget()
        if self.gradients.stored:
            paths.append(f"stored states of layer {start}")
        start = start if self.gradients.stored else 0
        # Frozen layers that run in every pass would get a needless backward pass inside a graph.
        graphable = self.gradients.stored or not self.config.model.freeze_layers
        # A checkpoint repeats its dropout by setting the random state, which cannot be done inside a graph.
        graphable = graphable and not (self.gradients.checkpointing and self._has_dropout)
        if isinstance(backbone, PackedBackbone) and backbone.fused and graphable:
            # A graph's buffers are fixed, so they must hold any pass: its tokens, sequences and longest sequence.
            texts = settings.batch_size * self.batcher.texts_per_row
            fullest = int(np.sort(costs)[-settings.batch_size :].sum())
            longest = min(int(costs.max()), self.source.position_limit or int(costs.max()))
            tokens = min(fullest, max(self.gradients.budget, int(costs.max())))
            rows = -(-settings.batch_size // self.processes.count)
            tokens = tokens_to_capture(backbone, self.batcher, rows, self.gradients.budget, tokens)
            sequences = min(tokens, texts * (int(costs.max() - 1) // longest + 1))
            if max(layers) > start and capture_graphs(
                backbone, self.compute, start, layers, (tokens, sequences, longest)
            ):
                paths.append("CUDA graphs")
        return [*paths, *(["fused optimizer"] if self.optimizer.fuse(self.compute) else [])]

    def _share_prefixes(self, batcher: Batcher, start: int = 0) -> list[str]:
        if self.config.data.rules == 1 and self._has_dropout:  # It would change the masks that a stored run drew.
            return []
        return share_prefixes(self.regressor.backbone, batcher, self.compute, self.regressor.head.layers, start)

    def _use_half_weights(self) -> list[str]:
        backbone, compute, first = self.regressor.backbone, self.compute, self.config.model.freeze_layers
        casts = compute.dtype != torch.float32 and not self.regressor.lora and first < max(self.regressor.head.layers)
        if compute.fast == "off" or not casts or not isinstance(backbone, PackedBackbone):
            return []
        if use_half_weights(backbone, compute, self.optimizer.keep_halves(compute.dtype), first):
            return ["half-precision weights"]
        self.optimizer.halves = None
        return []

    def _choose_budget(self) -> int:
        costs = self.batcher.costs
        if not self.compute.on_gpu:
            return cpu_budget(self.source, int(costs.max()), self.optimizer.size)
        measure = partial(gpu_budget, self.gradients.rehearse, costs, self.compute)
        return self.gradients.within_memory(measure, costs.argmax(axis=0, keepdims=True))

    def _storable_layer(self) -> int | None:
        """The highest layer whose output is the same in every pass, and from which the head's layers follow."""
        backbone, noisy = self.regressor.backbone, self.config.model.dropout or self.config.model.attention_dropout
        if self.config.fast == "off" or noisy or not isinstance(backbone, PackedBackbone):
            return None
        return min(frozen_depth(backbone) or 0, *self.regressor.head.layers) or None

    def _stored_states(self, batcher: Batcher) -> StoredStates | None:
        if batcher not in self._stored:
            layer, budget = self._storable_layer(), self.compute.inference_budget(self.source.width)
            self._stored[batcher] = None
            if layer and stored_states.fits(batcher, self.source.width, self.compute):
                self._stored[batcher] = StoredStates(self.regressor.backbone, layer, batcher, self.compute, budget)
        return self._stored[batcher]

    def begin(self, labels: Labels, seed: tuple[int, ...]) -> None:
        """Start a model: the first weights are copied into the same tensors, and fresh ones drawn from `seed`."""
        head, rows = self.regressor.head, labels.rows
        self.optimizer.restart()
        self.compute.seed(*seed)
        if not (self._start and self._start.with_head):
            head.load_state_dict(new_head(self.config, self.source, len(self.task.outputs)).state_dict())
        if self.regressor.lora and not self._start:
            self.regressor.lora.reset()
        self.objective.load_state_dict(self._new_objective().state_dict())
        reinitialise(self.regressor.backbone, self.config.model.reinit_layers)
        self.optimizer.follow_main(self.processes)  # Unlike cards may draw unlike numbers.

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
            with optimizer.perturbed(self._matrices, self.config.train.awp):
                self.gradients(rows, seed)
        loss = optimizer.step(rate)
        optimizer.update_average(index)
        return loss

    def predict(self, batcher: Batcher, rows: np.ndarray) -> np.ndarray:
        """`[rows, targets]` from the weights as they stand, shared out between the processes."""
        result = np.empty((len(batcher.costs), len(self.task.outputs)))
        mine = self.processes.share(rows, batcher.costs)
        found = result[mine]
        if len(mine):
            self.regressor.eval()
            self._share_prefixes(batcher)
            stored, budget = self._stored_states(batcher), self.compute.inference_budget(self.source.width)

            def predict(batch: PackedBatch) -> Tensor:
                return self.regressor.predict(batch, stored.of(batch) if stored else None)

            found = run_passes(predict, batcher, mine, self.compute, self.config.train.token_budget or budget)
            self.regressor.train()
        for theirs, values in self.processes.gather((mine, found)):
            result[theirs] = values
        return result[rows]


class Gradients:
    """Calling it leaves a step's whole gradient, times the loss scale, and its loss in the optimizer."""

    def __init__(
        self,
        regressor: Regressor,
        objective: Objective,
        optimizer: Optimizer,
        batcher: Batcher,
        compute: Compute,
        processes: Processes,
    ) -> None:
        self.regressor, self.objective, self.optimizer = regressor, objective, optimizer
        self.batcher, self.compute, self.processes = batcher, compute, processes
        self.budget = 1
        self.stored: StoredStates | None = None
        self.checkpointing = False

    def __call__(self, rows: np.ndarray, seed: tuple[int, ...]) -> None:
        mine = self.processes.share(rows, self.batcher.costs)
        errors = None
        if self.objective.needs_errors and self.processes.count > 1:
            errors = self.within_memory(partial(self._errors, mine, seed), mine)
            self.processes.add_up(errors)
        self.within_memory(partial(self._backward, mine, self.objective.totals(rows), errors, seed), mine)
        self.optimizer.add_up(self.processes)

    def _passes(self, rows: np.ndarray, seed: tuple[int, ...]) -> Iterator[tuple[PackedBatch, Tensor, Tensor]]:
        for index, part in enumerate(self.batcher.passes(rows, self.budget)):
            # Dropout then depends on the position alone: it is the same after a resume, and in `_errors`.
            self.compute.seed(*seed, self.processes.rank, index)
            batch = self.batcher.batch(part, self.compute.device)
            with self.compute.autocast():
                outputs, pooled = self.regressor(batch, self.stored and self.stored.of(batch))
            yield batch, outputs, pooled

    def _errors(self, rows: np.ndarray, seed: tuple[int, ...]) -> Tensor:
        """A batch-level loss needs the whole step's errors before any pass can know its gradient."""
        errors = torch.zeros(self.objective.error_shape, device=self.compute.device)
        with torch.no_grad():
            for batch, outputs, _ in self._passes(rows, seed):
                errors += self.objective.errors(outputs, batch)
        return errors

    def _backward(self, rows: np.ndarray, totals: Totals, errors: Tensor | None, seed: tuple[int, ...]) -> None:
        if self.objective.needs_errors and errors is None and len(self.batcher.passes(rows, self.budget)) > 1:
            errors = self._errors(rows, seed)
        for batch, outputs, pooled in self._passes(rows, seed):
            loss = self.objective(outputs, pooled, batch, totals, errors)
            loss.backward(self.optimizer.loss_scale)
            self.optimizer.add_loss(loss)

    def rehearse(self, rows: np.ndarray) -> None:
        """One pass that takes a training pass's memory and leaves no gradient."""
        # The budget counts tokens that are computed, so none may be shared here.
        batch = replace(self.batcher.batch(rows, self.compute.device), prefixes=None)
        try:
            with self.compute.autocast():
                outputs, _ = self.regressor(batch, self.stored and self.stored.of(batch))
            outputs.sum().backward()
        finally:
            self.optimizer.discard_gradient()

    def use_checkpointing(self) -> None:
        self.regressor.backbone.enable_checkpointing()
        self.checkpointing = True

    def within_memory(self, work: Callable[[], T], rows: np.ndarray) -> T:
        """Run `work`, giving up speed for memory until it fits: graphs, then the budget, then stored activations."""
        backbone, costs = self.regressor.backbone, self.batcher.costs[rows]
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # The failed pass's tensors are freed only once its exception is gone.
            self.optimizer.discard_gradient()
            if isinstance(backbone, PackedBackbone) and backbone.call_stack:
                backbone.call_stack, change = None, "without CUDA graphs"
            elif min(self.budget, costs.sum()) > costs.max():
                self.budget = int(min(self.budget, costs.sum())) // 2
                change = f"with a token budget of {self.budget:,}"
            elif not self.checkpointing:
                self.use_checkpointing()
                change = "with gradient checkpointing"
            else:
                raise UserError(
                    f"One text of {costs.max():,} tokens does not fit in the GPU's memory, even with gradient "
                    "checkpointing. Lower train.max_length, or try adapter=lora or model.freeze_layers."
                )
            torch.cuda.empty_cache()
            say(f"Out of memory: going on {change}.", every_process=True)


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
