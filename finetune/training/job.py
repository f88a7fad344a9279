"""A training job once its texts are encoded and its settings checked, before any weights are read."""

import numpy as np
import pandas as pd

from finetune.config.rules import Idle, IdleSetting, refuse_idle
from finetune.config.training import TrainConfig
from finetune.console import say
from finetune.data.batch import Batcher
from finetune.errors import UserError
from finetune.model.adapters import four_bit_options, state_space_mixers, target_modules
from finetune.model.backbones.dropout import dropout_keys
from finetune.model.backbones.packed import Backbone
from finetune.model.backbones.source import BackboneSource
from finetune.model.head import Head
from finetune.model.objective import Objective
from finetune.model.regressor import make_batcher, new_head, stored_source
from finetune.runs.identity import stored_run
from finetune.runs.splits import Split
from finetune.runtime.device import Compute
from finetune.runtime.processes import Processes
from finetune.training.engine import Engine, Labels, Start
from finetune.training.schedule import Plan
from finetune.training.teachers import TrainingTables


class Job:
    def __init__(self, tables: TrainingTables) -> None:
        self.tables, self.config = tables, tables.config
        config = self.config
        self.compute = Compute(config.train.precision, config.fast)
        self.source = BackboneSource(tables.backbone)
        head = new_head(config, self.source, len(tables.task.outputs))
        check_model(config, self.source, head, self.compute)
        try:
            refuse_idle(idle_on_backbone(config, self.source, head), vars(config)["given"])
        except IdleSetting:
            # A command that has begun a run must always be able to finish it.
            if not stored_run("train", config, config.model.backbone, tables.made_from):
                raise
        self._classes, self._class_count = None, None
        if column := config.loss.arcface.column:
            self._classes, names = pd.factorize(tables.rows[column].replace("", None), sort=True)
            self._class_count = len(names)
        Objective(config.loss, tables.task, head.pooled_width, self._class_count)  # Refuses bad options now.

        self.training = make_batcher(tables.training_texts(), config, self.source, head.unit, config.train.max_length)
        self.validation, self.test = self.training, None
        if config.infer_length != config.train.max_length:
            self.validation = make_batcher(tables.rows, config, self.source, head.unit, config.infer_length)
        if tables.test is not None:
            self.test = make_batcher(tables.test, config, self.source, head.unit, config.infer_length)

    def plan(self, split: Split) -> Plan:
        return Plan(split.train, self.tables.pool_rows(split), self.config.train, self.config.pseudo, split.seed)

    def planned_tokens(self, splits: list[Split]) -> int:
        return sum(self.plan(split).tokens(self.training.costs) for split in splits)

    def engine(self, splits: list[Split], processes: Processes) -> Engine:
        """An engine for the first of `splits`, which serves the rest too unless each has its own starting weights."""
        source, start = self.source, None
        if ancestor := self.tables.start:
            start = Start(ancestor.run.path / ancestor.models_for(splits[0].name)[0], self.tables.start_has_head)
            source = stored_source(start.folder, self.tables.backbone)
        tokens = self.planned_tokens(splits)
        return Engine(
            self.config,
            self.tables.task,
            source,
            self.training,
            self.compute,
            processes,
            tokens,
            start,
            self._class_count,
        )

    def labels(self, split: Split, pool_labels: np.ndarray | None) -> Labels:
        """Validation rows' labels are left out altogether."""
        tables, pseudo = self.tables, self.config.pseudo
        count, rows = len(self.training.costs), split.train
        values, weights = np.full((count, len(tables.task.outputs)), np.nan), np.ones(count)
        values[rows], weights[rows] = tables.labels[rows], tables.weights[rows]
        if pool_labels is not None:
            values[len(tables.rows) :] = pool_labels
            weights[tables.pool_rows(split)] = weights[rows].mean() * (pseudo.weight if pseudo.stage == "mixed" else 1)
        classes = None
        if self._classes is not None:
            classes = np.full(count, -1)
            classes[rows] = self._classes[rows]
        features = self.training.features
        if features is not None:
            features = features[:: len(features) // count]  # A row that is a pair has two lines. Its first stands in.
        return Labels(rows, values, weights, features, classes)

    def table_texts(self, batcher: Batcher) -> int:
        """How many of `batcher`'s texts are the training table's. They come first, and a row may be a pair."""
        return len(self.tables.rows) * batcher.texts_per_row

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
        self._describe_lengths("Training", self.training, config.train.max_length)
        if self.validation is not self.training:
            self._describe_lengths("Inference", self.validation, config.infer_length)
        text = self.training.encoded.decode(0, self.source.tokenizer)
        say(f"First input: {text if len(text) <= 400 else f'{text[:280]} ... {text[-100:]}'}")
        if tables.start:
            head = "its head" if tables.start_has_head else "a fresh head"
            layers = config.model.reinit_layers
            lost = f" model.reinit_layers={layers} discards what its top layers learned." if layers else ""
            say(f"Starting from {tables.start.run}, with {head}.{lost}")
        tables.remark()

    def _describe_lengths(self, name: str, batcher: Batcher, limit: int) -> None:
        encoded, count = batcher.encoded, self.table_texts(batcher)
        median, high, longest = np.percentile(encoded.lengths[:count], [50, 95, 100])
        say(
            f"{name} tokens a text: median {median:,.0f}, 95th percentile {high:,.0f}, longest {longest:,.0f}. "
            f"{encoded.cut[:count].mean():.1%} of texts are cut at {limit:,}."
        )


def check_model(config: TrainConfig, source: BackboneSource, head: Head, compute: Compute) -> None:
    model, depth = config.model, source.depth
    for key, count in (("reinit_layers", model.reinit_layers), ("freeze_layers", model.freeze_layers)):
        if count > depth:
            raise UserError(f"model.{key} is {count}, and {source.name} has {depth} layers. Set at most {depth}.")
    if model.reinit_layers and model.reinit_layers + model.freeze_layers > depth:
        raise UserError(
            f"model.reinit_layers={model.reinit_layers} reaches into the {model.freeze_layers} frozen layers of "
            f"{depth}, which would stay random. Lower one of the two."
        )
    if model.reinit_layers and max(head.layers) <= depth - model.reinit_layers:
        raise UserError("model.reinit_layers does nothing: pooling.layers reads only layers below those. Remove it.")
    if (model.reinit_layers or model.freeze_layers) and not Backbone(source.skeleton, source).layers:
        raise UserError(
            f"The layers of {source.name} are not separate, so model.reinit_layers and model.freeze_layers cannot "
            "act. Remove them."
        )
    if config.adapter.kind != "none":
        if model.freeze_layers == depth:
            raise UserError(f"model.freeze_layers={depth} leaves no layer for the adapter. Lower it.")
        if max(head.layers) <= model.freeze_layers:
            raise UserError("The adapter does nothing: pooling.layers reads only layers below it. List a higher one.")
        target_modules(source, config.adapter.modules, model.freeze_layers)
    if source.quantized and config.adapter.kind not in ("lora", "qlora"):
        raise UserError(
            f"The weights of {source.name} are already quantised, so they can neither train nor be quantised again. "
            "Set adapter=qlora, or name the checkpoint that they were made from."
        )
    if config.adapter.kind in ("qlora", "fp8") and state_space_mixers(source.skeleton):
        raise UserError(f"The state-space layers of {source.name} cannot read quantised weights. Set adapter=lora.")
    if model.attention_dropout not in (None, model.dropout) and not dropout_keys(source.config)[0]:
        raise UserError(
            f"model.attention_dropout cannot act: {source.name} has no rate of dropout for attention alone. "
            "Remove it; model.dropout sets every rate that a backbone has."
        )
    if model.gradient_checkpointing and not source.skeleton.supports_gradient_checkpointing:
        raise UserError(f"{source.name} has no gradient checkpointing. Remove model.gradient_checkpointing.")
    if config.adapter.kind == "qlora":
        four_bit_options(compute)
    if source.is_decoder and type(head.pooling).__name__ == "ClsPooling" and not config.pooling.part:
        raise UserError(f"{source.name} is a decoder: its first token sees none of the text. Use pooling=last.")


def idle_on_backbone(config: TrainConfig, source: BackboneSource, head: Head) -> Idle:
    model = config.model
    if (model.freeze_layers or model.freeze_embeddings) and max(head.layers) <= model.freeze_layers:
        for key in ("train.lr", "train.layer_decay"):
            yield key, True, "when every layer that is read is frozen. Remove it; train.head_lr is the head's rate."
        yield "model.gradient_checkpointing", model.gradient_checkpointing, "when no layer trains. Remove it."
    top_alone = 0 < model.freeze_layers == source.depth - 1
    yield "train.layer_decay", top_alone, "when only the top layer trains, at train.lr. Remove it."
    if model.dropout:
        in_attention, elsewhere = dropout_keys(source.config)
        yield "model.dropout", not (in_attention or elsewhere), f"on {source.name}, which has no dropout. Remove it."
        yield (
            "model.dropout",
            not elsewhere and model.attention_dropout is not None,
            f"beside model.attention_dropout: {source.name} has dropout only in its attention. Remove one of them.",
        )
