"""The training loop for one model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from finetune.metrics import as_loss
from finetune.training.checkpoint import Checkpoints, Position
from finetune.training.engine import Engine
from finetune.training.plan import Plan, Step
from finetune.training.progress import Log
from finetune.training.stopping import Stopped
from finetune.training.weight_changes import swapped


class Evaluations:
    """Scores the validation rows during training, keeps the best weights, and says when patience has run out."""

    def __init__(self, engine: Engine, score: Callable[[], float] | None) -> None:
        self._engine, self._score, self._settings = engine, score, engine.config.train
        keeps_best = score is not None and self._settings.keep == "best"
        self.best: Tensor | None = torch.zeros_like(engine.optimizer.weights, device="cpu") if keeps_best else None

    def run(self, step: Step, position: Position, log: Log) -> None:
        if self._score is None:
            return
        log.flush()
        engine, metric = self._engine, self._engine.config.metric
        with swapped(engine.optimizer.weights, engine.average):
            score = self._score()
            position.evaluations_since_best += 1
            best = math.nan if position.best_score is None else position.best_score
            if math.isfinite(score) and as_loss(metric, score) < as_loss(metric, best):
                position.best_score, position.best_step, position.evaluations_since_best = score, step.number, 0
                if self.best is not None:
                    self.best.copy_(engine.optimizer.weights)
        log.evaluation(step, metric, score)
        position.stopped_early = position.evaluations_since_best >= (self._settings.patience or math.inf)

    def final_weights(self, position: Position) -> Tensor | None:
        """The weights to keep, or None for the trained ones as they stand."""
        return self.best if self.best is not None and position.best_step else self._engine.average


def fit(
    engine: Engine,
    plan: Plan,
    position: Position,
    evaluations: Evaluations,
    checkpoints: Checkpoints,
    log: Log,
    asked_to_stop: Callable[[], bool],
) -> None:
    for step in plan.steps(position.step):
        if position.stopped_early:
            break
        loss = engine.step(step.rows, step.number, step.rate, step.adversarial)
        log.step(step, loss, int(engine.batcher.costs[step.rows].sum()))
        if step.evaluate:
            evaluations.run(step, position, log)
        stop, save = engine.processes.any(asked_to_stop(), checkpoints.due(step.number))
        if stop or save:
            log.flush()
            checkpoints.save(position)
        if stop:
            log.line(f"saved at step {step.number}")
            engine.processes.wait()  # A launcher kills the rest as soon as one process ends.
            raise Stopped
    log.flush()
