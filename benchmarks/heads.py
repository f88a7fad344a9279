"""What each pooling head costs."""

import copy
import statistics

import numpy as np
import torch

from benchmarks.case import Case
from benchmarks.stopwatch import Stopwatch
from benchmarks.workload import Workload
from finetune.api import compose
from finetune.compose.arguments import group_options
from finetune.model.regressor import make_batcher, new_head

# Beside the shipped choices, the costliest ways to set the two-stage head.
VARIANTS = [
    "pooling=two_stage pooling.unit=word",
    "pooling=two_stage pooling.unit=paragraph pooling.outer=attention",
    "pooling=two_stage pooling.unit=word pooling.outer=lstm",
]


def pooling_costs(case: Case) -> dict[str, float]:
    """Seconds a step for each head's batch, forward and backward passes and update.

    The heads are timed alone, on random states: in a whole step, a few percent would be lost in the noise.
    """
    work = Workload(case)
    choices = [f"pooling={name}" for name in group_options("pooling", [])] + VARIANTS
    return {choice: _seconds(work, choice) for choice in choices}


def _seconds(work: Workload, choice: str) -> float:
    config, device = copy.copy(work.config), work.compute.device
    config.pooling = compose("train", choice.split(), train="any.csv", text="text", targets="score").pooling
    head = new_head(config, work.source, len(config.data.targets)).to(device)
    optimizer = torch.optim.AdamW(head.parameters(), fused=True)
    batches = work.sample.shuffled
    batcher = make_batcher(work.rows.iloc[batches.ravel()], config, work.source, head.unit, work.case.max_length)
    steps = np.arange(batches.size).reshape(batches.shape)
    pool = torch.randn(len(head.layers), int(batcher.costs[steps].sum(axis=1).max()), work.source.width, device=device)

    def run() -> None:
        for rows in steps:
            states = [layer[: batcher.costs[rows].sum()].requires_grad_() for layer in pool]
            outputs, _ = head(states, batcher.batch(rows, device))
            outputs.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    run()
    stopwatch = Stopwatch(work.case.repeats)
    stopwatch.time(run, work.tokens(batches))
    return statistics.median(stopwatch.seconds) / len(steps)
