"""A training job's tables, with the runs that it learns from: teachers and a starting point. This needs no torch."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.config.parse import parse
from finetune.config.training import TrainConfig
from finetune.errors import UserError, user_path
from finetune.inference.predictor import PredictOptions, input_settings, predictor_for
from finetune.runs.identity import carried_on, describe, pin_files, start_run, stored_run
from finetune.runs.inheritance import predecessor_of
from finetune.runs.lineage import Ancestor, backbone_ancestors
from finetune.runs.run import Run, find_runs
from finetune.runs.splits import Split, Tables
from finetune.tables.copies import fingerprint
from finetune.tables.rows import load_rows


class TrainingTables(Tables):
    def __init__(self, config: TrainConfig) -> None:
        config, self._inputs = pin_files(config)
        column = config.loss.arcface.column
        super().__init__(config.data, config.cv, config.metric, config.task, training_only=[column] if column else [])
        self.config = config = replace(config, data=self.data)

        self.pool = None if config.pseudo.pool is None else load_pool(config.pseudo.pool, config.data)
        self._with_pool = None if self.pool is None else self.copies_in(self.pool)
        teachers = find_teachers(config.pseudo.teachers, config.out)
        self.teachers = [Ancestor(run, "pseudo.teachers", self) for run in teachers]
        check_teachers(self.teachers, self.task.outputs)
        self.start, self.start_has_head = None, False
        if config.model.init_from:
            self.start_has_head = check_start(Run(config.model.init_from), config, self._inputs["model.backbone"])
            self.start = Ancestor(Run(config.model.init_from), "model.init_from", self)
        bases = backbone_ancestors(config.model.backbone, self)
        ancestors = [*self.teachers, *([self.start] if self.start else []), *bases]

        self.splits = self.split(
            config.seed, ancestors, weightless=config.data.rules == 1, selects=self.selects_on_validation
        )
        self.chosen = self.splits
        if config.cv.only is not None:
            names = {f"fold-{fold}" for fold in config.cv.only}
            if unknown := sorted(names - {split.name for split in self.splits}):
                known = sorted(set(self.folds.tolist()) - {-1})
                raise UserError(f"cv.only names {unknown[0]}, and this run's folds are {known}. Choose from those.")
            self.chosen = [split for split in self.splits if split.name in names]

    def pool_rows(self, split: Split) -> np.ndarray:
        """The pool's rows that a model may learn from. They are numbered after the training table's."""
        if self._with_pool is None:
            return np.empty(0, int)
        ours, pool = self._with_pool
        return len(self.rows) + np.flatnonzero(~np.isin(pool, ours[split.validation]).any(1))

    @property
    def selects_on_validation(self) -> bool:
        return self.config.train.keep == "best" or self.config.train.patience is not None

    def training_texts(self) -> pd.DataFrame:
        """The training table's inputs, then the pool's."""
        data = self.config.data
        columns = list(dict.fromkeys([*data.text_columns, *data.features]))
        return pd.concat([each[columns] for each in (self.rows, self.pool) if each is not None], ignore_index=True)

    @cached_property
    def _origins(self) -> dict[str, Any]:
        inputs = self._inputs | ({} if self.pool is None else {"pool rows": fingerprint(self.pool)})
        sources = {"teachers": [each.run for each in self.teachers], "start": [self.start.run] if self.start else []}
        return {"sources": sources, "inputs": inputs}

    @cached_property
    def made_from(self) -> dict[str, Any]:
        return describe(self.config, self.rows, self.test, **self._origins)

    @property
    def backbone(self) -> str:
        """A Hub model stays at the revision that this run, the run that it refits or its start was begun on."""
        name = self.config.model.backbone
        earlier = predecessor_of(self.config)
        run = (
            stored_run("train", self.config, name, self.made_from)
            or (earlier.run.origin if earlier and not earlier.taught else None)
            or (self.start.run if self.start else None)
        )
        return run.at_revision(name) if run else name

    def open_run(self, revision: str | None) -> Run:
        name = self.config.model.backbone
        facts = {"name": name, "task": self.task, "revisions": {name: revision}, **self._origins}
        return start_run("train", self.config, self.rows, self.test, **facts)


def read_tables(config: TrainConfig) -> TrainingTables:
    return carried_on("train", config, config.model.backbone, TrainingTables)


def load_pool(source: Any, data: Data) -> pd.DataFrame:
    """The pool is only ever numbered: it need have no ids."""
    pool = load_rows(source, replace(data, id=None), labels="none")
    if not len(pool):
        raise UserError("pseudo.pool has no rows. Name a table of unlabelled texts, or remove the pseudo settings.")
    return pool


def find_teachers(names: list[str], out: str | None) -> list[Run]:
    """When the command is repeated, a glob also matches the student that it began the first time."""

    def is_student(run: Run) -> bool:
        if out:
            return run.path.resolve() == user_path(out).resolve()
        return run.kind == "train" and run.config["pseudo"]["teachers"] == names

    runs = find_runs(names)
    return [run for run in runs if not is_student(run)] or runs


def check_teachers(teachers: list[Ancestor], targets: list[str]) -> None:
    for teacher in teachers:
        if missing := [name for name in targets if name not in teacher.run.task.outputs]:
            raise UserError(f'pseudo.teachers: {teacher.run} does not predict "{missing[0]}". Choose a run that does.')


def label_pool(
    teachers: list[Ancestor], config: TrainConfig, names: list[str], outputs: list[str]
) -> dict[str, np.ndarray]:
    """For each of the student's models, `[pool rows, targets]`: the mean over the teachers' models for it."""
    options = PredictOptions(trust_code=config.trust_code, fast=config.fast, resident=False)
    labels: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for teacher in teachers:
        run, ours = teacher.run, config.data
        predictor = predictor_for(run, options)
        join = ours.join if ours.join_on == run.data.join_on else None
        data = replace(input_settings(run, join=join, encoding=ours.encoding, columns=ours.columns), id=None)
        rows = load_rows(config.pseudo.pool, data, labels="none", extra=predictor.extra, numeric=predictor.numeric)
        columns = [run.task.outputs.index(name) for name in outputs]
        made = {
            model: predictor.predict(rows, model)
            for model in dict.fromkeys(each for name in names for each in teacher.models_for(name))
        }
        for name in names:
            labels[name].append(np.mean([made[model] for model in teacher.models_for(name)], axis=0)[:, columns])
    return {name: np.mean(each, axis=0) for name, each in labels.items()}


def pool_shift(pool: np.ndarray, labels: np.ndarray, targets: list[str]) -> dict[str, float]:
    """How far the pool's mean prediction lies above the training labels' mean, in each target's units."""
    return dict(zip(targets, (pool.mean(0) - np.nanmean(labels, 0)).tolist(), strict=True))


def check_start(run: Run, config: TrainConfig, backbone: str) -> bool:
    """Refuse a starting run whose weights do not fit these settings. Returns whether its head fits too.

    `backbone` is the fingerprint of `model.backbone`.
    """
    if run.kind != "train":
        raise UserError(f"model.init_from: {run} is a {run.kind} run. Name one made by `finetune train`.")
    theirs = parse(TrainConfig, run.config)
    if run.manifest["made_from"]["model.backbone"] != backbone:
        raise UserError(
            f"model.init_from: {run} has another backbone. Set model.backbone={theirs.model.backbone}, with the "
            "files that it held then."
        )
    for key in ("kind", "rank", "alpha", "modules"):
        if (value := getattr(theirs.adapter, key)) != getattr(config.adapter, key):
            raise UserError(f"model.init_from: {run} has adapter.{key}={value}. Use the same adapter settings.")
    if config.adapter.kind != "none" and (frozen := theirs.model.freeze_layers) != config.model.freeze_layers:
        raise UserError(f"model.init_from: {run} has adapters on other layers. Set model.freeze_layers={frozen}.")
    same_columns = theirs.task == config.task and all(
        getattr(theirs.data, key) == getattr(config.data, key)
        for key in ("targets", "classes", "features", "categories")
    )
    return same_columns and theirs.pooling == config.pooling
