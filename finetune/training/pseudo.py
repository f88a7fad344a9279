"""Pseudo-labels for an unlabelled pool, made fold by fold."""

from dataclasses import replace

import numpy as np
import pandas as pd

from finetune.config.train import TrainConfig
from finetune.data.rows import load_rows
from finetune.errors import UserError
from finetune.paths import user_path
from finetune.predict.dispatch import predictor_for
from finetune.predict.inputs import input_settings
from finetune.predict.options import PredictOptions
from finetune.runs.ancestors import Ancestor
from finetune.runs.run import Run, find_runs


def load_pool(config: TrainConfig) -> pd.DataFrame:
    """The pool is only ever numbered: it need have no ids."""
    pool = load_rows(config.pseudo.pool, replace(config.data, id=None), labels="none")
    if not len(pool):
        raise UserError("pseudo.pool has no rows. Name a table of unlabelled texts, or remove the pseudo settings.")
    return pool


def find_teachers(config: TrainConfig) -> list[Run]:
    """When the command is repeated, a glob also matches the student that it began the first time."""

    def is_student(run: Run) -> bool:
        if config.out:
            return run.path.resolve() == user_path(config.out).resolve()
        return run.kind == "train" and run.config["pseudo"]["teachers"] == config.pseudo.teachers

    runs = find_runs(config.pseudo.teachers)
    return [run for run in runs if not is_student(run)] or runs


def check_teachers(teachers: list[Ancestor], targets: list[str]) -> None:
    for teacher in teachers:
        if missing := [name for name in targets if name not in teacher.run.data.targets]:
            raise UserError(f'pseudo.teachers: {teacher.run} does not predict "{missing[0]}". Choose a run that does.')


def label_pool(teachers: list[Ancestor], config: TrainConfig, names: list[str]) -> dict[str, np.ndarray]:
    """For each of the student's models, `[pool rows, targets]`: the mean over the teachers' models for it."""
    options = PredictOptions(trust_code=config.trust_code, fast=config.fast, resident=False)
    labels: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for teacher in teachers:
        run, ours = teacher.run, config.data
        predictor = predictor_for(run, options)
        join = ours.join if ours.join_on == run.data.join_on else None
        data = replace(input_settings(run, join=join, encoding=ours.encoding, columns=ours.columns), id=None)
        rows = load_rows(config.pseudo.pool, data, labels="none", extra=predictor.extra, numeric=predictor.numeric)
        columns = [run.data.targets.index(name) for name in ours.targets]
        made = {
            model: predictor.predict(rows, model)
            for model in dict.fromkeys(each for name in names for each in teacher.models_for(name))
        }
        for name in names:
            labels[name].append(np.mean([made[model] for model in teacher.models_for(name)], axis=0)[:, columns])
    return {name: np.mean(each, axis=0) for name, each in labels.items()}


def shift(pool: np.ndarray, labels: np.ndarray, targets: list[str]) -> dict[str, float]:
    """How far the pool's mean prediction lies above the training labels' mean, in each target's units."""
    return dict(zip(targets, (pool.mean(0) - np.nanmean(labels, 0)).tolist(), strict=True))
