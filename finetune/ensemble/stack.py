"""`finetune stack`: ridge or boosted trees over runs' predictions and features, on the runs' own folds."""

from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.config.ensemble import StackConfig
from finetune.console import say, show_table
from finetune.data.rows import load_rows
from finetune.data.table import source_name
from finetune.ensemble.finish import OwnInputs, finish, score_of
from finetune.ensemble.learners import Learned, fit_ridge, fit_trees, require_lightgbm
from finetune.ensemble.members import Members, gather_members, looked_up
from finetune.ensemble.rows import shared_inputs, training_rows
from finetune.ensemble.splits import Blocks, Splits
from finetune.errors import UserError
from finetune.metrics import higher_is_better
from finetune.predict.combiner import Combiner, inputs_of
from finetune.predict.ensemble import FINAL
from finetune.predict.features import compute_features, feature_names
from finetune.runs.run import Run


def stack(config: StackConfig) -> Run:
    started = perf_counter()
    if config.method == "lightgbm":
        require_lightgbm()
    members = gather_members(config.runs, config.out, config.metric)
    if config.features.lengths is None:
        config = replace(config, features=replace(config.features, lengths=shared_inputs(members, members.runs).text))
    own, splits = _own_inputs(config, members), Splits.of(members)
    names = [*map(str, members.runs), *feature_names(config.features)]
    say(f"Stacking {len(members.runs):,} runs and {own.values.shape[1]} features with {config.method}.")
    models = {name: _fit(config, members, own.values, splits, blocks) for name, blocks in splits.models()}
    key, amounts = _influence(models[FINAL])
    influence = {name: dict(zip(members.targets, row, strict=True)) for name, row in zip(names, amounts, strict=True)}
    say("Coefficients:" if key == "weights" else "Share of the trees' splits:")
    show_table(
        ["input", *members.targets], [(name, *row) for name, row in zip(names, amounts, strict=True) if any(row)]
    )
    alone = pd.Series([score_of(members, each) for each in members.predictions])
    best = alone.max() if higher_is_better(members.metric) else alone.min()
    say(f"The best single run scores {best:,.4f}.")
    pruned = {name: model.pruned() for name, model in models.items()}
    return finish(config, members, pruned, own, started=started, method=config.method, **{key: influence})


def _fit(config: StackConfig, members: Members, features: np.ndarray, splits: Splits, blocks: Blocks) -> Combiner:
    rows, count = splits.rows(blocks), len(members.runs)
    known = ~np.isnan(features[rows])
    fill = np.where(known, features[rows], 0).sum(0) / np.maximum(known.sum(0), 1)
    learned: list[Learned] = []
    for target, name in enumerate(members.targets):
        labelled = rows[~np.isnan(members.truth[rows, target])]
        if not len(labelled):
            raise UserError(f'All labels of "{name}" are in one fold, so a stack cannot be fitted without that fold.')
        inputs = inputs_of(members.predictions[:, labelled, target], features[labelled], fill)
        masks = [np.isin(splits.blocks[labelled], held) for _, held in splits.inner(blocks)]
        inner = [(np.flatnonzero(~held), np.flatnonzero(held)) for held in masks if held.any() and not held.all()]
        labels = members.truth[labelled, target]
        if config.method == "ridge":
            learned.append(fit_ridge(inputs, labels, count, inner, config.ridge.penalty))
        else:
            learned.append(fit_trees(inputs, labels, count, inner, config.lightgbm))
    weights, intercept = np.column_stack([each.weights for each in learned]), [each.intercept for each in learned]
    trees = [each.trees for each in learned] if config.method == "lightgbm" else []
    return Combiner(list(range(count)), weights, np.array(intercept), fill, trees)


def _influence(model: Combiner) -> tuple[str, list[list[float]]]:
    """Its name in metrics.json, and [inputs, targets] coefficients or shares of the splits."""
    if not model.trees:
        return "weights", model.weights.tolist()
    nodes = [np.concatenate([tree["input"] for tree in trees]) for trees in model.trees]
    counts = np.column_stack([np.bincount(each[each >= 0], minlength=len(model.weights)) for each in nodes])
    return "importances", (counts / np.maximum(counts.sum(0), 1)).tolist()


def _own_inputs(config: StackConfig, members: Members) -> OwnInputs:
    features, tables, id_column = config.features, config.data, members.reference.data.id_column
    names = [*features.text_columns, *features.columns]
    for name in names:
        if name in (*members.targets, "fold", id_column):
            raise UserError(f'"{name}" is a label, the fold or the id, so it cannot be a feature. Remove it.')
    data = Data(
        id=tables.id or members.reference.data.id,
        text=features.text_columns,
        features=features.columns,
        encoding=tables.encoding,
        columns=tables.columns,
        join=tables.join,
        join_on=tables.join_on,
    )

    def with_columns(rows: pd.DataFrame, source: Any) -> pd.DataFrame:
        """Columns that the members read stay as they have them. The rest come from the user's table."""
        read = shared_inputs(members, members.runs)
        wanted = [name for name in names if name not in rows or name not in (*read.text, *read.features)]
        if source is None or not wanted:
            return rows
        texts, numbers = ([name for name in each if name in wanted] for each in (data.text, data.features))
        table = load_rows(source, replace(data, text=texts, features=numbers), labels="none")
        table = looked_up(table, data.id_column, pd.Index(rows[id_column]), source_name(source))
        return rows.assign(**{name: table[name] for name in wanted})

    def for_test(rows: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray] | None:
        rows = with_columns(rows, tables.test)
        if lacking := [name for name in names if name not in rows]:
            say(f'No submission.csv is written, because the test rows have no "{lacking[0]}". Give it in data.test.')
            return None
        return rows, compute_features(rows, features)

    rows = with_columns(training_rows(members, names), tables.train)
    for name in names:
        if name not in rows:
            raise UserError(f'No member read the column "{name}". Name a table that has it in data.train.')
        if (name in features.text_columns) == pd.api.types.is_numeric_dtype(rows[name]):
            kind = "numbers, not text" if name in features.text_columns else "text, not numbers"
            raise UserError(f'"{name}" holds {kind}. features.columns takes numbers; lengths and overlap take text.')
    return OwnInputs(data, rows[list(dict.fromkeys(names))], compute_features(rows, features), for_test)
