"""A model's steps: each one's rows and learning rate, derived from the seed and the position alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from finetune.config.training import Pseudo, Train


class Step(NamedTuple):
    number: int  # From 1, over all stages.
    rows: np.ndarray
    rate: float  # The share of the peak learning rate.
    epoch: float  # Epochs done once this step is, over all stages.
    adversarial: bool
    evaluate: bool


class _Stage(NamedTuple):
    rows: np.ndarray
    epochs: int


def rate_at(step: int, steps: int, settings: Train) -> float:
    """Warm-up, then decay towards 0, for `step` from 0. No step has a rate of 0, which would waste it."""
    warmup = round(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    return (1 - done) ** (settings.power if settings.schedule == "polynomial" else 1)


class Plan:
    """`pool` holds the pseudo-labelled rows. As a first stage, it gets a warm-up and decay of its own."""

    def __init__(self, rows: np.ndarray, pool: np.ndarray, settings: Train, pseudo: Pseudo, seed: tuple[int, ...]):
        self._settings, self._seed = settings, seed
        self._stages = [_Stage(np.concatenate([rows, pool]), settings.epochs)]
        if len(pool) and pseudo.stage == "first":
            self._stages = [_Stage(pool, pseudo.epochs), _Stage(rows, settings.epochs)]

    def __len__(self) -> int:
        return sum(math.ceil(len(rows) / self._settings.batch_size) * epochs for rows, epochs in self._stages)

    def tokens(self, costs: np.ndarray) -> int:
        return sum(int(costs[rows].sum()) * epochs for rows, epochs in self._stages)

    def steps(self, done: int = 0) -> Iterator[Step]:
        """The steps after the first `done`."""
        settings, size = self._settings, self._settings.batch_size
        number = earlier_epochs = 0
        for stage in self._stages:
            per_epoch, last_stage = math.ceil(len(stage.rows) / size), stage is self._stages[-1]
            for epoch in range(stage.epochs):
                order = np.random.default_rng([*self._seed, earlier_epochs]).permutation(stage.rows)
                adversarial = last_stage and settings.awp.rate > 0 and epoch + 1 >= settings.awp.from_epoch
                for index in range(per_epoch):
                    number += 1
                    if number <= done:
                        continue
                    rate = rate_at(epoch * per_epoch + index, stage.epochs * per_epoch, settings)
                    evaluations = settings.evals_per_epoch if last_stage else 0
                    evaluate = (index + 1) * evaluations // per_epoch > index * evaluations // per_epoch
                    rows = order[index * size : (index + 1) * size]
                    yield Step(number, rows, rate, earlier_epochs + (index + 1) / per_epoch, adversarial, evaluate)
                earlier_epochs += 1
