"""`finetune probe`: embed once, fit a head for each fold, and write an ordinary run."""

import os
import time
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from finetune.config.probes import Backbones, Head, ProbeConfig
from finetune.console import say, size
from finetune.errors import UserError
from finetune.inference.predictor import PredictOptions
from finetune.probes.cache import Embeddings
from finetune.probes.fit import fit_head, fit_temperature
from finetune.probes.frozen import ProbePredictor, assemble
from finetune.probes.ridge import Labels, held_out_blocks
from finetune.probes.stored_heads import Arrays, Inputs, apply_head
from finetune.runs.files import atomic_folder, backbone_fingerprint, pinned_backbone
from finetune.runs.identity import carried_on, describe, start_run, stored_run
from finetune.runs.lineage import backbone_ancestors
from finetune.runs.results import collect, show_results
from finetune.runs.run import Run, write_fitted
from finetune.runs.splits import Split, Tables
from finetune.tables.cells import first, quoted
from finetune.tables.folds import unit_codes
from finetune.tables.pairs import cut_graph, model_inputs

LARGEST_MATRIX = 20_000
"""The most rows of a square matrix that a head holds: 3.2 GB, of which a solver needs about five."""

_CHOSEN = ("gamma", "penalty")


class _ProbeTables(Tables):
    def __init__(self, config: ProbeConfig) -> None:
        columns = {"extra": config.embed.mention_columns, "numeric": config.embed.offset_columns}
        super().__init__(config.data, config.cv, config.metric, config.task, **columns)
        self.config = replace(config, data=self.data)
        self.contents = [backbone_fingerprint(name) for name in config.model.backbone]
        self.inputs = {"model.backbone": " ".join(self.contents), "order of spans": ", ".join(config.embed.spans)}

    @cached_property
    def made_from(self) -> dict[str, Any]:
        return describe(self.config, self.rows, self.test, inputs=self.inputs)


def probe(config: ProbeConfig) -> Run:
    started = time.monotonic()
    names = [pinned_backbone(name) for name in config.model.backbone]
    name = f"probe-{Path(names[0]).name}"
    tables = carried_on("probe", replace(config, model=Backbones(names)), name, _ProbeTables)
    config, stored = tables.config, stored_run("probe", tables.config, name, tables.made_from)
    texts = {"training": tables.rows} | ({} if tables.test is None else {"test": tables.test})
    # Mistakes are found before the folder is made, or the corrected command would find it taken.
    if config.head.kind == "span_mlp":
        _check_candidate_labels(tables)
    ancestors = [found for each in names for found in backbone_ancestors(each, tables)]
    splits = tables.split(config.seed, ancestors)
    pinned = [stored.at_revision(each) for each in names] if stored else names
    backbones = _open_backbones(pinned, tables.contents, texts, config)
    _check_size(splits, sum(map(len, texts.values())), sum(each.width for each in backbones), config)
    revisions = {key: each.revision for key, each in zip(names, backbones, strict=True)}
    run = start_run(
        "probe",
        config,
        tables.rows,
        tables.test,
        name=name,
        task=tables.task,
        inputs=tables.inputs,
        revisions=revisions,
    )
    with run.lock("probe", wait=True):
        if not _is_finished(run, tables):
            inputs = _inputs(backbones, texts, config)
            _fit_models(run, inputs["training"], tables, splits, config)
            collect(run, _predict(run, inputs, splits), seconds=time.monotonic() - started)
        else:
            say(f"{run} is already finished.")
    show_results(run)
    return run


def _open_backbones(
    names: list[str], contents: list[str], tables: dict[str, pd.DataFrame], config: ProbeConfig
) -> list[Embeddings]:
    """`contents` are the backbones' fingerprints. Where a row is a pair, they read two inputs for it."""
    texts = {}
    for key, rows in tables.items():
        texts[key], data = model_inputs(rows, config.data, config.task)
    config = replace(config, data=data)
    return [Embeddings(name, content, texts, config) for name, content in zip(names, contents, strict=True)]


def _check_candidate_labels(tables: Tables) -> None:
    data, rows, values = tables.data, tables.rows, np.nan_to_num(tables.labels)
    if (row := first((values < 0).any(1) | (values.sum(1) > 1 + 1e-6))) is not None:
        raise UserError(
            f"head.kind=span_mlp chooses at most one candidate, but the row with id "
            f"{quoted(rows[data.id_column].iloc[row])} has the labels {values[row].tolist()}. Give 1 to the right "
            "candidate and 0 to the others, or use head.kind=ridge."
        )


def _check_size(splits: list[Split], texts: int, width: int, config: ProbeConfig) -> None:
    kind, count = config.head.kind, max(len(split.train) for split in splits)
    columns = width * max(1, len(config.embed.spans))
    fewer = 'Name fewer layers, such as "embed.layers=[-1,-3]", or use fewer rows.'
    if kind == "svr" and count > LARGEST_MATRIX:
        raise UserError(f"SVR takes at most {LARGEST_MATRIX:,} training rows, not {count:,}. Use head.kind=kernel.")
    head, usual = config.head, Head()
    if head.landmarks != usual.landmarks and count <= head.exact_rows == usual.exact_rows:
        raise UserError(
            f"head.landmarks does nothing with {count:,} training rows, which get the exact kernel. "
            "Remove it, or lower head.exact_rows."
        )
    if kind == "ridge" and min(count, columns) > LARGEST_MATRIX:
        raise UserError(
            f"Ridge takes at most {LARGEST_MATRIX:,} dimensions or {LARGEST_MATRIX:,} training rows, and there are "
            f"{columns:,} and {count:,}. {fewer}"
        )
    # In float32, and twice while the layers are joined.
    needed = 8 * columns * texts
    if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise UserError(f"The embeddings need {size(needed)} of memory, and this machine has {size(memory)}. {fewer}")


def _is_finished(run: Run, tables: Tables) -> bool:
    files = list(run.model_names)
    if tables.test is not None:
        files.append("submission.csv")
    if (tables.folds >= 0).any():
        files.append("oof.csv")
    return run.complete and all((run.path / name).exists() for name in files)


def _inputs(backbones: list[Embeddings], tables: dict[str, pd.DataFrame], config: ProbeConfig) -> dict[str, Inputs]:
    taken = [backbone.take() for backbone in backbones]
    return {
        key: assemble([vectors for each in taken for vectors in each.pop(key)], rows, config)
        for key, rows in tables.items()
    }


def _fit_models(run: Run, inputs: Inputs, tables: Tables, splits: list[Split], config: ProbeConfig) -> None:
    groups = unit_codes(tables.rows, config.data, config.cv.group) if config.cv.group else None
    say(f"Fitting {config.head.kind} on {inputs.embedded_columns(config.head.kind):,} dimensions.")
    tables.remark()
    for split in (split for split in splits if not (run.path / split.name).exists()):
        train, random = split.train, np.random.default_rng(split.seed[::2])
        blocks = np.zeros(len(tables.rows), int)
        blocks[train] = held_out_blocks(tables.copies[train], None if groups is None else groups[train])
        fit = partial(_fit, blocks=blocks, inputs=inputs, tables=tables, random=random)
        arrays = fit(train, config.head)
        if tables.task.gives_chances:
            fitted, held = _inner_split(train, blocks, tables)
            heads = [config.head]
            if tables.compares:  # A pair that is left out shares its texts with others, which favours a small penalty.
                penalties = config.head.penalty or arrays["penalty"][0] * np.logspace(0, 3, 4)
                heads = [replace(config.head, penalty=[each]) for each in penalties]
            scores = [apply_head(head.kind, fit(fitted, head), inputs, held) for head in heads]
            temperatures, losses = zip(*(fit_temperature(each, tables.labels[held]) for each in scores), strict=True)
            best = int(np.argmin(losses))
            if tables.compares:
                arrays = fit(train, heads[best])
            arrays["temperature"] = temperatures[best]
        with atomic_folder(run.path / split.name) as folder:
            save_file({name: np.ascontiguousarray(each) for name, each in arrays.items()}, folder / "head.safetensors")
            write_fitted(folder, split.fitted)
        chosen = [f"{name} {', '.join(f'{each:.3g}' for each in arrays[name])}" for name in _CHOSEN if name in arrays]
        say("; ".join([f"{split.name}: {len(train):,} rows", *chosen]))


def _fit(
    rows: np.ndarray, head: Head, blocks: np.ndarray, inputs: Inputs, tables: Tables, random: np.random.Generator
) -> Arrays:
    values = tables.labels[rows]
    if not inputs.turning:
        return fit_head(head, inputs, rows, Labels(values, tables.weights[rows], blocks[rows]), random)
    # Both orders of each row, so that the head favours neither.
    values = np.vstack([values, tables.task.mirrored(values, tables.data.swap_targets)])
    if tables.compares:  # A tie gets the score 0, whose sigmoid is a half.
        values = values - 0.5
    twice = np.tile(rows, 2)
    labels = Labels(values, tables.weights[twice], blocks[twice])
    return fit_head(head, inputs.in_both_orders(rows), np.arange(len(twice)), labels, random)


def _inner_split(train: np.ndarray, blocks: np.ndarray, tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """Training rows to fit on, and a quarter that shares no text with those. All of them twice, where that fails."""
    held = barred = np.unique(blocks[train], return_inverse=True)[1] % 4 == 0
    if tables.texts is not None:
        held = cut_graph(texts := tables.texts[train], 4) == 0
        barred = np.isin(texts, texts[held]).any(1)
    return (train[~barred], train[held]) if held.any() and not barred.all() else (train, train)


def _predict(run: Run, inputs: dict[str, Inputs], splits: list[Split]) -> dict[str, dict[str, np.ndarray]]:
    """Each model's predictions, made from its saved head as `finetune predict` makes them."""
    predictor = ProbePredictor(run, PredictOptions(resident=False))
    models: dict[str, dict[str, np.ndarray]] = {split.name: {} for split in splits}
    for split in splits:
        if len(split.validation):
            models[split.name]["validation"] = predictor.apply(inputs["training"], split.validation, [split.name])
        if (test := inputs.get("test")) and split.name in run.predicting_models:
            models[split.name]["test"] = predictor.apply(test, np.arange(len(test.embeddings)), [split.name])
    return models
