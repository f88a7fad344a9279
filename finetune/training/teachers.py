"""Other runs that a model learns from: the teachers of pseudo-labels, and `model.init_from`. It needs no torch."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from finetune import metrics
from finetune.config.parse import parse
from finetune.config.training import TrainConfig
from finetune.errors import UserError, user_path
from finetune.inference.predictor import PredictOptions, input_settings, predictor_for
from finetune.runs.files import backbone_fingerprint, pinned_backbone
from finetune.runs.identity import model_names, own_file, start_run
from finetune.runs.run import Run, find_runs
from finetune.runs.splits import Ancestor, backbone_ancestor, prepare_rows
from finetune.tables.rows import fingerprint, load_rows, text_keys


@dataclass
class Split:
    """One model's rows. Pool rows are numbered after the training table's."""

    name: str
    seed: tuple[int, ...]
    train: np.ndarray
    validation: np.ndarray
    pool: np.ndarray
    fitted: np.ndarray  # Text keys of every row that shaped this model or its ancestors.


def _pin_files(config: TrainConfig) -> tuple[TrainConfig, dict[str, str]]:
    """The settings with absolute paths to their files, and the fingerprints that stand for those in the identity."""
    config = replace(config, model=replace(config.model, backbone=pinned_backbone(config.model.backbone)))
    inputs = {"model.backbone": backbone_fingerprint(config.model.backbone)}
    for name in ("pooling", "loss"):
        section, key = getattr(config, name), f"{name}._target_"
        if file := own_file(key, section._target_):
            config = replace(config, **{name: replace(section, _target_=file.target)})
            inputs[key] = file.fingerprint
    return config, inputs


class Tables:
    def __init__(self, config: TrainConfig) -> None:
        config, self._inputs = _pin_files(config)
        self.config, data = config, config.data
        classes = config.loss.arcface.column
        self.rows, self.test = prepare_rows(data, config.cv, training_only=[classes] if classes else [])
        self.labels = self.rows[data.targets].to_numpy(float)
        metrics.check_labels(config.metric, self.labels, data.targets)
        self.folds, self.keys = self.rows["fold"].to_numpy(), text_keys(self.rows, data)

        self.pool = None if config.pseudo.pool is None else load_pool(config)
        self._pool_keys = np.empty(0, np.uint64) if self.pool is None else text_keys(self.pool, data)
        self.teachers = [Ancestor(run, "pseudo.teachers", self.rows, data) for run in find_teachers(config)]
        check_teachers(self.teachers, data.targets)
        self.start, self.start_has_head = None, False
        if config.model.init_from:
            self.start_has_head = check_start(Run(config.model.init_from), config, self._inputs["model.backbone"])
            self.start = Ancestor(Run(config.model.init_from), "model.init_from", self.rows, data)
        self._base = backbone_ancestor(config.model.backbone, self.rows, data)

        self.splits = [self._split(name) for name in model_names(self.rows, config.cv.full_fits)]
        self.chosen = self.splits
        if config.cv.only is not None:
            names = {f"fold-{fold}" for fold in config.cv.only}
            if unknown := sorted(names - {split.name for split in self.splits}):
                known = sorted(set(self.folds.tolist()) - {-1})
                raise UserError(f"cv.only names {unknown[0]}, and this run's folds are {known}. Choose from those.")
            self.chosen = [split for split in self.splits if split.name in names]

    def _split(self, name: str) -> Split:
        kind, _, number = name.partition("-")
        held_out = self.folds == int(number) if kind == "fold" else np.zeros(len(self.folds), bool)
        labelled = ~np.isnan(self.labels)
        if not (counts := labelled[~held_out].sum(0)).all():
            raise UserError(
                f'{name} has no label of "{self.config.data.targets[counts.argmin()]}" to learn from. '
                "Label more rows, change the folds, or drop the target."
            )
        train = np.flatnonzero(~held_out & labelled.any(1))
        pool = len(self.rows) + np.flatnonzero(~np.isin(self._pool_keys, self.keys[held_out]))
        fitted = [self.keys if self.selects_on_validation else self.keys[train]]
        fitted += [each.fitted_keys(name) for each in (*self.teachers, self.start, self._base) if each]
        seed = (self.config.seed, int(kind == "full"), int(number))
        return Split(name, seed, train, np.flatnonzero(held_out), pool, np.unique(np.concatenate(fitted)))

    @property
    def selects_on_validation(self) -> bool:
        return self.config.train.keep == "best" or self.config.train.patience is not None

    def training_texts(self) -> pd.DataFrame:
        """The training table's inputs, then the pool's."""
        data = self.config.data
        columns = list(dict.fromkeys([*data.text_columns, *data.features]))
        return pd.concat([each[columns] for each in (self.rows, self.pool) if each is not None], ignore_index=True)

    def open_run(self) -> Run:
        inputs = self._inputs | ({} if self.pool is None else {"pool rows": fingerprint(self.pool)})
        backbone = self.config.model.backbone
        sources = {"teachers": [each.run for each in self.teachers], "start": [self.start.run] if self.start else []}
        return start_run("train", self.config, self.rows, self.test, name=backbone, sources=sources, inputs=inputs)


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
    same_columns = (theirs.data.targets, theirs.data.features) == (config.data.targets, config.data.features)
    return same_columns and theirs.pooling == config.pooling
