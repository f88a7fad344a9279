"""`finetune probe`: embed once, fit a head for each fold, and write an ordinary run."""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from finetune import metrics
from finetune.config.probes import Backbones, Head, ProbeConfig
from finetune.console import say, size
from finetune.errors import UserError
from finetune.inference.predictor import PredictOptions
from finetune.probes.cache import Embeddings
from finetune.probes.fit import fit_head
from finetune.probes.frozen import Predictor, assemble
from finetune.probes.ridge import Labels, held_out_blocks
from finetune.probes.stored_heads import Inputs
from finetune.runs.files import atomic_folder, backbone_fingerprint, fold_of, pinned_backbone
from finetune.runs.identity import model_names, start_run
from finetune.runs.results import show_results, write_results
from finetune.runs.run import Run, write_fitted
from finetune.runs.splits import backbone_ancestor, prepare_rows
from finetune.tables.cells import first, quoted
from finetune.tables.folds import parted_duplicates, unit_codes
from finetune.tables.rows import text_keys

LARGEST_MATRIX = 20_000
"""The most rows of a square matrix that a head holds: 3.2 GB, of which a solver needs about five."""

_CHOSEN = ("gamma", "penalty")


def probe(config: ProbeConfig) -> Run:
    started = time.monotonic()
    names = [pinned_backbone(name) for name in config.model.backbone]
    config = replace(config, model=Backbones(names))
    tables = _read_tables(config)
    rows, contents = tables["training"], [backbone_fingerprint(name) for name in names]
    # Mistakes are found before the folder is made, or the corrected command would find it taken.
    inherited = _inherited_keys(rows, config)
    backbones = [Embeddings(name, content, tables, config) for name, content in zip(names, contents, strict=True)]
    _check_size(tables, sum(each.width for each in backbones), config)
    fingerprints = {"model.backbone": " ".join(contents), "order of spans": ", ".join(config.embed.spans)}
    name = f"probe-{Path(names[0]).name}"
    run = start_run("probe", config, rows, tables.get("test"), name=name, inputs=fingerprints)
    with run.lock("probe", wait=True):
        if not _is_finished(run, tables):
            inputs = _inputs(backbones, tables, config)
            _fit_models(run, inputs["training"], rows, config, inherited)
            write_results(run, *_predict(run, inputs, rows), complete=True, seconds=time.monotonic() - started)
        else:
            say(f"{run} is already finished.")
    show_results(run)
    return run


def _read_tables(config: ProbeConfig) -> dict[str, pd.DataFrame]:
    data, extra, numeric = config.data, config.embed.mention_columns, config.embed.offset_columns
    rows, test = prepare_rows(data, config.cv, extra=extra, numeric=numeric)
    tables = {"training": rows} | ({} if test is None else {"test": test})
    for table in tables.values():
        if data.targets[0] in table:
            metrics.check_labels(config.metric, table[data.targets].to_numpy(float), data.targets)
    for fold in np.unique(rows["fold"]):
        labelled = rows[data.targets].iloc[_training_rows(rows, config, fold)].notna().any()
        if not labelled.all():
            outside = f" outside fold {fold}" * bool(fold >= 0)
            raise UserError(f'Every row{outside} with a label for "{labelled.idxmin()}" has weight 0. Raise some.')
    values = rows[data.targets].fillna(0).to_numpy(float)
    if config.head.kind == "span_mlp" and (row := first((values < 0).any(1) | (values.sum(1) > 1 + 1e-6))) is not None:
        raise UserError(
            f"head.kind=span_mlp chooses at most one candidate, but the row with id "
            f"{quoted(rows[data.id_column].iloc[row])} has the labels {values[row].tolist()}. Give 1 to the right "
            "candidate and 0 to the others, or use head.kind=ridge."
        )
    return tables


def _inherited_keys(rows: pd.DataFrame, config: ProbeConfig) -> dict[str, list[np.ndarray]]:
    """For each model, what its fine-tuned backbones were fitted on. Refuses one that saw rows that are scored."""
    ancestors = [each for name in config.model.backbone if (each := backbone_ancestor(name, rows, config.data))]
    return {model: [each.fitted_keys(model) for each in ancestors] for model in model_names(rows, config.cv.full_fits)}


def _training_rows(rows: pd.DataFrame, config: ProbeConfig, fold: int) -> np.ndarray:
    """The rows that teach the model for `fold`, or for fold -1 a model on all rows."""
    teaches = rows[config.data.targets].notna().any(axis=1) & ((rows["fold"] != fold) | (fold < 0))
    return np.flatnonzero(teaches & (rows[config.data.weight] > 0) if config.data.weight else teaches)


def _check_size(tables: dict[str, pd.DataFrame], width: int, config: ProbeConfig) -> None:
    rows, kind = tables["training"], config.head.kind
    folds = [-1] if config.cv.full_fits else np.unique(rows["fold"])
    count = max(len(_training_rows(rows, config, fold)) for fold in folds if fold >= 0 or len(folds) == 1)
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
    needed = 8 * columns * sum(map(len, tables.values()))
    if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise UserError(f"The embeddings need {size(needed)} of memory, and this machine has {size(memory)}. {fewer}")


def _is_finished(run: Run, tables: dict[str, pd.DataFrame]) -> bool:
    files = [*run.model_names, *["submission.csv"] * ("test" in tables)]
    files += ["oof.csv"] * bool((tables["training"]["fold"] >= 0).any())
    return run.complete and all((run.path / name).exists() for name in files)


def _inputs(backbones: list[Embeddings], tables: dict[str, pd.DataFrame], config: ProbeConfig) -> dict[str, Inputs]:
    taken = [backbone.take() for backbone in backbones]
    return {
        key: assemble([vectors for each in taken for vectors in each.pop(key)], rows, config)
        for key, rows in tables.items()
    }


def _fit_models(
    run: Run, inputs: Inputs, rows: pd.DataFrame, config: ProbeConfig, inherited: dict[str, list[np.ndarray]]
) -> None:
    data, group, keys = config.data, config.cv.group, text_keys(rows, config.data)
    values = rows[data.targets].to_numpy(float)
    weights = rows[data.weight].to_numpy(float) if data.weight else np.ones(len(rows))
    groups = unit_codes(rows, data, group) if group else None
    say(f"Fitting {config.head.kind} on {inputs.embedded_columns(config.head.kind):,} dimensions.")
    if parted := parted_duplicates(rows, data, rows["fold"].to_numpy()):
        say(f"{parted:,} rows have the same text as a row in another fold, which may flatter the CV score.")
    for model in run.model_names:
        if (run.path / model).exists():
            continue
        train = _training_rows(rows, config, fold_of(model))
        blocks = held_out_blocks(keys[train], None if groups is None else groups[train])
        random = np.random.default_rng([config.seed, int(model.partition("-")[2])])
        arrays = fit_head(config.head, inputs, train, Labels(values[train], weights[train], blocks), random)
        with atomic_folder(run.path / model) as folder:
            save_file({name: np.ascontiguousarray(each) for name, each in arrays.items()}, folder / "head.safetensors")
            write_fitted(folder, np.concatenate([keys[train], *inherited[model]]))
        chosen = [f"{name} {', '.join(f'{each:.3g}' for each in arrays[name])}" for name in _CHOSEN if name in arrays]
        say("; ".join([f"{model}: {len(train):,} rows", *chosen]))


def _predict(run: Run, inputs: dict[str, Inputs], rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray | None]:
    """OOF and test predictions, made from the saved heads as `finetune predict` makes them."""
    predictor = Predictor(run, PredictOptions(resident=False))
    oof = np.full((len(rows), len(run.data.targets)), np.nan)
    for model in run.model_names:
        if (fold := fold_of(model)) >= 0:
            held_out = np.flatnonzero(rows["fold"] == fold)
            oof[held_out] = predictor.apply(inputs["training"], held_out, [model])
    if (test := inputs.get("test")) is None:
        return oof, None
    return oof, predictor.apply(test, np.arange(len(test.embeddings)), run.predicting_models)
