"""A step's rows to summed gradients, over as many passes and processes as it takes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from finetune.console import say
from finetune.data.batch import Batcher, PackedBatch, split_passes
from finetune.errors import UserError
from finetune.model.device import Compute
from finetune.model.objective import Objective
from finetune.model.packed import PackedBackbone
from finetune.model.processes import Processes
from finetune.model.regressor import Regressor
from finetune.training.optimizer import Optimizer
from finetune.training.stored_states import StoredStates

T = TypeVar("T")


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
        self._checkpointing = False

    def __call__(self, rows: np.ndarray, seed: tuple[int, ...]) -> None:
        mine = self.processes.share(rows, self.batcher.costs)
        errors = None
        if self.objective.needs_errors and self.processes.count > 1:
            errors = self.within_memory(partial(self._errors, mine, seed), mine)
            self.processes.add_up(errors)
        self.within_memory(partial(self._backward, mine, self.objective.totals(rows), errors, seed), mine)
        self.processes.add_up(self.optimizer.sums)

    def _passes(self, rows: np.ndarray, seed: tuple[int, ...]) -> Iterator[tuple[PackedBatch, Tensor, Tensor]]:
        for index, part in enumerate(split_passes(rows, self.batcher.costs, self.budget) if len(rows) else ()):
            # Dropout then depends on the position alone: it is the same after a resume, and in `_errors`.
            self.compute.seed(*seed, self.processes.rank, index)
            batch = self.batcher.batch(part, self.compute.device)
            with self.compute.autocast():
                outputs, pooled = self.regressor(batch, self.stored and self.stored.of(batch))
            yield batch, outputs, pooled

    def _errors(self, rows: np.ndarray, seed: tuple[int, ...]) -> Tensor:
        """A batch-level loss needs the whole step's errors before any pass can know its gradient."""
        errors = torch.zeros(self.regressor.head.output.out_features, device=self.compute.device)
        with torch.no_grad():
            for batch, outputs, _ in self._passes(rows, seed):
                errors += self.objective.errors(outputs, batch)
        return errors

    def _backward(self, rows: np.ndarray, totals: Any, errors: Tensor | None, seed: tuple[int, ...]) -> None:
        several = len(rows) > 1 and self.batcher.costs[rows].sum() > self.budget
        if self.objective.needs_errors and errors is None and several:
            errors = self._errors(rows, seed)
        for batch, outputs, pooled in self._passes(rows, seed):
            loss = self.objective(outputs, pooled, batch, totals, errors)
            loss.backward(self.optimizer.loss_scale)
            self.optimizer.loss += loss.detach()

    def rehearse(self, rows: np.ndarray) -> None:
        """One pass that takes a training pass's memory and leaves no gradient."""
        batch = self.batcher.batch(rows, self.compute.device)
        try:
            with self.compute.autocast():
                outputs, _ = self.regressor(batch, self.stored and self.stored.of(batch))
            outputs.sum().backward()
        finally:
            self.optimizer.sums.zero_()

    def use_checkpointing(self) -> None:
        self.regressor.backbone.enable_checkpointing()
        self._checkpointing = True

    def within_memory(self, work: Callable[[], T], rows: np.ndarray) -> T:
        """Run `work`, giving up speed for memory until it fits: graphs, then the budget, then stored activations."""
        backbone, costs = self.regressor.backbone, self.batcher.costs[rows]
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # The failed pass's tensors are freed only once its exception is gone.
            self.optimizer.sums.zero_()
            if isinstance(backbone, PackedBackbone) and backbone.call_stack:
                backbone.call_stack, change = None, "without CUDA graphs"
            elif min(self.budget, costs.sum()) > costs.max():
                self.budget = int(min(self.budget, costs.sum())) // 2
                change = f"with a token budget of {self.budget:,}"
            elif not self._checkpointing:
                self.use_checkpointing()
                change = "with gradient checkpointing"
            else:
                raise UserError(
                    f"One text of {costs.max():,} tokens does not fit in the GPU's memory, even with gradient "
                    "checkpointing. Lower train.max_length, or try adapter=lora or model.freeze_layers."
                )
            torch.cuda.empty_cache()
            say(f"Out of memory: going on {change}.", every_process=True)
