"""A training job once its texts are encoded and its settings checked, before any weights are read."""

import numpy as np
import pandas as pd

from finetune.console import say
from finetune.data.folds import parted_duplicates
from finetune.model.device import Compute
from finetune.model.inputs import make_batcher
from finetune.model.objective import Objective
from finetune.model.processes import Processes
from finetune.model.regressor import new_head, stored_source
from finetune.model.source import BackboneSource
from finetune.training.checks import check_model
from finetune.training.engine import Engine, Labels, Start
from finetune.training.plan import Plan
from finetune.training.tables import Split, Tables


class Job:
    def __init__(self, tables: Tables) -> None:
        self.tables, self.config = tables, tables.config
        config = self.config
        self.compute = Compute(config.train.precision, config.fast)
        self.source = BackboneSource(config.model.backbone)
        head = new_head(config, self.source)
        check_model(config, self.source, head, self.compute)
        self._classes, self._class_count = None, None
        if column := config.loss.arcface.column:
            self._classes, names = pd.factorize(tables.rows[column].replace("", None), sort=True)
            self._class_count = len(names)
        Objective(config.loss, config.data.targets, head.pooled_width, self._class_count)  # Refuses bad options now.

        self.training = make_batcher(tables.training_texts(), config, self.source, head.unit, config.train.max_length)
        self.validation, self.test = self.training, None
        if config.infer_length != config.train.max_length:
            self.validation = make_batcher(tables.rows, config, self.source, head.unit, config.infer_length)
        if tables.test is not None:
            self.test = make_batcher(tables.test, config, self.source, head.unit, config.infer_length)

    def plan(self, split: Split) -> Plan:
        return Plan(split.train, split.pool, self.config.train, self.config.pseudo, split.seed)

    def planned_tokens(self, splits: list[Split]) -> int:
        return sum(self.plan(split).tokens(self.training.costs) for split in splits)

    def engine(self, splits: list[Split], processes: Processes) -> Engine:
        """An engine for the first of `splits`, which serves the rest too unless each has its own starting weights."""
        source, start = self.source, None
        if ancestor := self.tables.start:
            start = Start(ancestor.run.path / ancestor.models_for(splits[0].name)[0], self.tables.start_has_head)
            source = stored_source(start.folder, self.config.model.backbone)
        tokens = self.planned_tokens(splits)
        return Engine(self.config, source, self.training, self.compute, processes, tokens, start, self._class_count)

    def labels(self, split: Split, pool_labels: np.ndarray | None) -> Labels:
        """Validation rows' labels are left out altogether."""
        tables, data, pseudo = self.tables, self.config.data, self.config.pseudo
        count, rows = len(self.training.costs), split.train
        values, weights = np.full((count, len(data.targets)), np.nan), np.ones(count)
        values[rows] = tables.labels[rows]
        if data.weight:
            weights[rows] = tables.rows[data.weight].to_numpy(float)[rows]
        if pool_labels is not None:
            values[len(tables.rows) :] = pool_labels
            weights[split.pool] = weights[rows].mean() * (pseudo.weight if pseudo.stage == "mixed" else 1)
        classes = None
        if self._classes is not None:
            classes = np.full(count, -1)
            classes[rows] = self._classes[rows]
        return Labels(rows, values, weights, self.training.features, classes)

    def describe(self) -> None:
        tables, config = self.tables, self.config
        count, folds = len(tables.rows), sum(split.name.startswith("fold-") for split in tables.splits)
        sizes = [f"{count:,} training rows in {folds} folds" if folds else f"{count:,} training rows"]
        sizes += [
            f"{len(rows):,} {name} rows"
            for name, rows in (("test", tables.test), ("pool", tables.pool))
            if rows is not None
        ]
        say(f"{', '.join(sizes)}. {self.source.name} on {self.compute.device.type}, in {self.compute.precision}.")
        for name, batcher, limit in (
            ("Training", self.training, config.train.max_length),
            *([("Inference", self.validation, config.infer_length)] if self.validation is not self.training else []),
        ):
            encoded = batcher.encoded
            median, high, longest = np.percentile(encoded.lengths[:count], [50, 95, 100])
            say(
                f"{name} tokens a text: median {median:,.0f}, 95th percentile {high:,.0f}, longest {longest:,.0f}. "
                f"{encoded.cut[:count].mean():.1%} of texts are cut at {limit:,}."
            )
        text = self.training.encoded.decode(0, self.source.tokenizer)
        say(f"First input: {text if len(text) <= 400 else f'{text[:280]} ... {text[-100:]}'}")
        if tables.start:
            head = "its head" if tables.start_has_head else "a fresh head"
            layers = config.model.reinit_layers
            lost = f" model.reinit_layers={layers} discards what its top layers learned." if layers else ""
            say(f"Starting from {tables.start.run}, with {head}.{lost}")
        if parted := parted_duplicates(tables.rows, config.data, tables.folds):
            say(f"{parted:,} rows have a duplicate text in another fold, since groups or imported folds part them.")
