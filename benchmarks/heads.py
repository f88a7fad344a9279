"""What each pooling head and each task costs."""

import statistics
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from benchmarks.case import Case
from benchmarks.stopwatch import Stopwatch
from benchmarks.workload import Workload
from finetune.api import compose
from finetune.compose.arguments import group_options
from finetune.model.objective import Objective
from finetune.model.regressor import Regressor, make_batcher
from finetune.tasks import TASKS

# Beside the shipped choices, the costliest ways to set the two-stage head.
VARIANTS = [
    "pooling=two_stage pooling.unit=word",
    "pooling=two_stage pooling.unit=paragraph pooling.outer=attention",
    "pooling=two_stage pooling.unit=word pooling.outer=lstm",
]
TASK_CHOICES = ["task=grades", "task=grades loss=ordinal", "task=classes", "task=comparisons", "loss=pearson"]


def pooling_costs(case: Case) -> dict[str, float]:
    """Seconds a step for each head's batch, forward and backward passes, loss and update.

    The heads are timed alone, on random states: in a whole step, a few percent would be lost in the noise.
    """
    work = Workload(case)
    choices = [f"pooling={name}" for name in group_options("pooling", [])] + VARIANTS + TASK_CHOICES
    return {choice: _seconds(work, choice) for choice in choices}


class _RandomStates(torch.nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        most = 2 * int(work.batcher.costs[work.sample.shuffled].sum(axis=1).max())  # A lone text is paired with itself.
        self.pool = torch.randn(work.source.depth + 1, most, work.source.width, device=work.compute.device)

    def forward(self, batch, layers):
        return [self.pool[layer, : len(batch.ids)].requires_grad_() for layer in layers]


def _seconds(work: Workload, choice: str) -> float:
    """Every task reads the same texts in a step, with made-up labels of five levels. Comparisons read them in pairs."""
    batches, data, device = work.sample.shuffled, work.config.data, work.compute.device
    rows, pairs = work.rows.iloc[batches.ravel()].reset_index(drop=True), "comparisons" in choice
    chosen = compose("train", choice.split(), train="any.csv", text=["a", "b"], targets="score")
    if pairs:
        texts = rows[data.text_columns].agg(" ".join, axis=1).to_numpy().repeat(1 + batches.shape[1] % 2)
        rows = pd.DataFrame({"a": texts[::2], "b": texts[1::2], "wins": 1.0})
        data = replace(data, text=["a", "b"], targets=["wins"], template={}, cut_order=[], features=[])
    elif chosen.task == "classes":
        data = replace(data, targets=data.targets[:1], classes=list("01234"))
    levels = np.arange(len(rows)) % 5
    rows = rows.assign(**dict.fromkeys(data.targets, levels.astype(str) if data.classes else levels / 4))
    config = replace(
        work.config, data=data, task=chosen.task, pooling=chosen.pooling, loss=chosen.loss, adapter=chosen.adapter
    )
    task = TASKS[config.task].of(rows, data)
    with patch("finetune.model.regressor.load_backbone", return_value=_RandomStates(work)):
        regressor = Regressor(config, work.source, work.compute, task, training=True)
    objective = Objective(config.loss, task, regressor.head.pooled_width).to(device)
    objective.prepare(task.labels(rows), None, np.arange(len(rows)), None, 0, device)
    optimizer = torch.optim.AdamW(regressor.parameters(), fused=True)
    batcher = make_batcher(rows, config, work.source, regressor.head.unit, work.case.max_length)
    steps = np.arange(len(rows)).reshape(len(batches), -1)

    def run() -> None:
        for step in steps:
            batch = batcher.batch(step, device)
            objective(*regressor(batch), batch, objective.totals(step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    run()
    stopwatch = Stopwatch(work.case.repeats)
    stopwatch.time(run, work.tokens(batches))
    return statistics.median(stopwatch.seconds) / len(steps)
