"""One model, from its first step or its checkpoint to its folder in the run."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

from finetune.config.parse import to_dict
from finetune.config.training import Tracking, Train
from finetune.errors import UserError
from finetune.launcher import Stopped, deferred_stop, rank
from finetune.metrics import Metric
from finetune.runs.files import PREDICTIONS, SUMMARY, atomic_folder, write_json
from finetune.runs.results import peak_memory
from finetune.runs.run import Run, write_fitted
from finetune.runs.splits import Split
from finetune.training.checkpoint import Checkpoints, Position
from finetune.training.engine import Engine
from finetune.training.job import Job
from finetune.training.optimizer import Optimizer
from finetune.training.progress import Log, Tracker
from finetune.training.schedule import Plan, Step
from finetune.training.teachers import TrainingTables, pool_shift

# About how long a machine has left once it is told that it will be pre-empted.
_NOTICE_SECONDS = 10
# A token takes about this many times as long to train on as to predict.
_TRAINING_COST = 3


class Evaluations:
    """Scores the validation rows during training, keeps the best weights, and says when patience has run out."""

    def __init__(
        self, optimizer: Optimizer, metric: Metric, settings: Train, score: Callable[[], float] | None
    ) -> None:
        self._optimizer, self._metric, self._settings, self._score = optimizer, metric, settings, score
        optimizer.track_best(score is not None and settings.keep == "best")

    def run(self, step: Step, position: Position, log: Log) -> None:
        if self._score is None:
            return
        log.flush()
        optimizer, metric = self._optimizer, self._metric
        with optimizer.averaged():
            score = self._score()
            position.evaluations_since_best += 1
            best = math.nan if position.best_score is None else position.best_score
            if math.isfinite(score) and metric.as_loss(score) < metric.as_loss(best):
                position.best_score, position.best_step, position.evaluations_since_best = score, step.number, 0
                optimizer.mark_best()
        log.evaluation(step, metric.name, score)
        position.stopped_early = position.evaluations_since_best >= (self._settings.patience or math.inf)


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


def train_model(
    job: Job, engine: Engine, run: Run, split: Split, pool_labels: np.ndarray | None, stop_marker: Path | None
) -> None:
    config, tables, is_main, plan = job.config, job.tables, engine.processes.is_main, job.plan(split)
    truth, metric = tables.labels[split.validation], tables.task.metric(config.metric)

    def validate() -> float:
        # A run in format 1 goes on choosing its checkpoints by the score that it began with.
        score_of = metric.score if config.data.rules == 1 else metric.score_fold
        return score_of(truth, engine.predict(job.validation, split.validation))

    engine.begin(job.labels(split, pool_labels), split.seed)
    evaluations = Evaluations(engine.optimizer, metric, config.train, validate if len(split.validation) else None)
    path = run.checkpoint(split.name)
    checkpoints = Checkpoints(path, config.checkpoint, engine)
    position = checkpoints.restore(with_budget=config.train.token_budget is None)
    summary: dict[str, Any] = {}
    with ExitStack() as stack:
        tracker = Tracker(
            config.tracking if is_main else Tracking(),
            group=run.path.name,
            name=split.name,
            run_id=position.tracking_id,
            config=to_dict(config),
            folder=run.path,
        )
        stack.callback(lambda: tracker.finish(summary or None))
        asked_to_stop = stack.enter_context(deferred_stop(stop_marker))
        with Log(
            split.name, len(plan), config.train.lr, position, tracker, speak=is_main, bar=stop_marker is None
        ) as log:
            if position.step:
                log.line(f"resuming after step {position.step}")
            fit(engine, plan, position, evaluations, checkpoints, log, asked_to_stop)
        began = time.monotonic()
        if _prediction_is_long(job, split, plan.tokens(job.training.costs), position.seconds):
            checkpoints.save(position)

        kept_best = engine.optimizer.settle(best=bool(position.best_step))
        predictions = _predict(job, engine, split)
        score = metric.score_fold(truth, predictions["validation"]) if len(truth) else math.nan
        summary |= {
            "score": score if math.isfinite(score) else None,
            "steps": position.step,
            "kept_step": position.best_step if kept_best else position.step,
            "stopped_early": position.step < len(plan),
            "seconds": position.seconds + time.monotonic() - began,
            **_engine_summary(engine),
        }
        if pool_labels is not None:
            summary |= _report_pool(tables, split, pool_labels, log)
        if is_main:
            with atomic_folder(run.path / split.name) as folder:
                engine.regressor.save(folder)
                write_fitted(folder, split.fitted)
                write_json(folder / "curves.json", position.curves)
                save_file(
                    {name: np.ascontiguousarray(each) for name, each in predictions.items()}, folder / PREDICTIONS
                )
                write_json(folder / SUMMARY, {"peak_memory": peak_memory(), **summary})
            path.unlink(missing_ok=True)
        scored = f", {config.metric} {score:,.4f}"
        log.line(f"done in {summary['seconds']:,.0f} s{scored if len(truth) else ''}")
        if engine.processes.any(asked_to_stop())[0]:  # A signal during prediction may have reached one process only.
            raise Stopped


def _prediction_is_long(job: Job, split: Split, trained_tokens: int, seconds: float) -> bool:
    """Whether predicting would outlast the notice that a pre-empted machine gets. If not, the model's folder is
    written sooner than a checkpoint would be."""
    tokens = job.validation.costs[split.validation].sum() + (job.test.costs.sum() if job.test else 0)
    return bool(seconds * tokens / (_TRAINING_COST * trained_tokens) > _NOTICE_SECONDS)


def _predict(job: Job, engine: Engine, split: Split) -> dict[str, np.ndarray]:
    predictions = {}
    if len(split.validation):
        predictions["validation"] = engine.predict(job.validation, split.validation)
    if job.test:
        predictions["test"] = engine.predict(job.test, np.arange(len(job.test.costs)))
    if not all(np.isfinite(each).all() for each in predictions.values()):
        raise UserError(
            f"{split.name} predicts values that are not finite. Lower train.lr, or set train.precision=fp32."
        )
    return predictions


def _report_pool(tables: TrainingTables, split: Split, pool_labels: np.ndarray, log: Log) -> dict[str, Any]:
    """Log how the model used the pool, and return the same for its summary."""
    used = len(tables.pool_rows(split))
    shift = pool_shift(pool_labels, tables.labels[split.train], tables.task.outputs)
    by_target = ", ".join(f"{name} {value:+,.4f}" for name, value in shift.items())
    log.line(f"used {used:,} of the pool's {len(pool_labels):,} rows")
    log.line(f"the pool's mean prediction minus the training labels' mean: {by_target}")
    return {"pool_rows": used, "pool_shift": shift}


def _engine_summary(engine: Engine) -> dict[str, Any]:
    compute = engine.compute
    return {
        "precision": compute.precision,
        "processes": engine.processes.count,
        "rank": rank(),
        "token_budget": engine.gradients.budget,
        "fast_paths": engine.fast_paths,
        **({"peak_memory": torch.cuda.max_memory_allocated(compute.device)} if compute.on_gpu else {}),
    }
