"""Pseudo-labels for an unlabelled pool, made fold by fold."""

from dataclasses import replace

import numpy as np
import pandas as pd

from finetune.config.train import TrainConfig
from finetune.data.rows import load_rows
from finetune.errors import UserError
from finetune.predict.dispatch import predictor_for
from finetune.predict.options import PredictOptions
from finetune.training.ancestors import Ancestor


def load_pool(config: TrainConfig) -> pd.DataFrame:
    """The pool is only ever numbered: it need have no ids."""
    return load_rows(config.pseudo.pool, replace(config.data, id=None), labels="none")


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
        join = (ours.join or run.data.join) if run.data.join_on else None
        data = replace(run.data, id=None, encoding=ours.encoding, columns=ours.columns, join=join)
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
