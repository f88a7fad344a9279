"""The rows and other runs that a training job reads. This needs no torch, so mistakes in them are found at once."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from finetune import metrics
from finetune.config.train import TrainConfig
from finetune.data.rows import fingerprint, text_keys
from finetune.errors import UserError
from finetune.model.own_file import own_file
from finetune.runs.ancestors import Ancestor, backbone_ancestor
from finetune.runs.files import backbone_fingerprint, pinned_backbone
from finetune.runs.folder import model_names, start_run
from finetune.runs.prepare import prepare_rows
from finetune.runs.run import Run
from finetune.training import pseudo
from finetune.training.start import check_start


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

        self.pool = None if config.pseudo.pool is None else pseudo.load_pool(config)
        self._pool_keys = np.empty(0, np.uint64) if self.pool is None else text_keys(self.pool, data)
        self.teachers = [Ancestor(run, "pseudo.teachers", self.rows, data) for run in pseudo.find_teachers(config)]
        pseudo.check_teachers(self.teachers, data.targets)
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
