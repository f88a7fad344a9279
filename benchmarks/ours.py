"""Our training step and prediction loop, built as `finetune train` and `finetune predict` build them."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.workload import Workload
from finetune.fast.paths import speed_up
from finetune.fast.sharing import share_prefixes
from finetune.inference.passes import run_passes
from finetune.model.regressor import Regressor
from finetune.runtime.processes import Processes
from finetune.tasks import Task
from finetune.training.engine import Engine, Labels


class Ready(NamedTuple):
    """`run` does the job for some batches, [steps, batch size]."""

    run: Callable[[np.ndarray], None]
    paths: list[str]


def new_engine(work: Workload) -> Engine:
    """The fast paths are those that a whole run on this table would choose."""
    config, batcher = work.config, work.batcher
    planned = int(batcher.costs.sum()) * config.train.epochs * max(config.cv.folds - 1, 1)
    engine = Engine(
        config, Task(config.data.targets), work.source, batcher, work.compute, Processes(alone=True), planned
    )
    engine.begin(Labels(np.arange(len(work.rows)), work.labels, np.ones(len(work.rows)), batcher.features), (0,))
    return engine


def training(work: Workload) -> Ready:
    engine, indices, adversarial = new_engine(work), count(), work.config.train.awp.rate > 0

    def run(batches: np.ndarray) -> None:
        losses = [engine.step(rows, next(indices), adversarial=adversarial) for rows in batches]
        # A step whose gradient is not finite skips its update, and would look fast.
        if not torch.stack(losses).isfinite().all():
            raise FloatingPointError("the loss is not finite")

    return Ready(run, [*engine.fast_paths, f"passes of up to {engine.gradients.budget:,} tokens"])


def prediction(work: Workload) -> Ready:
    """The fast paths are those that every fold's model would get for this table."""
    config, compute = work.config, work.compute
    regressor = Regressor(config, work.source, compute, Task(config.data.targets), training=False)
    budget = compute.inference_budget(work.source.width)
    paths = speed_up(regressor.backbone, compute, int(work.batcher.costs.sum()) * max(config.cv.folds, 1))
    paths += share_prefixes(regressor.backbone, work.batcher, compute, regressor.head.layers)

    def run(batches: np.ndarray) -> None:
        if not np.isfinite(run_passes(regressor.predict, work.batcher, batches.ravel(), compute, budget)).all():
            raise FloatingPointError("the predictions are not finite")

    return Ready(run, [*paths, f"passes of up to {budget:,} tokens"])
