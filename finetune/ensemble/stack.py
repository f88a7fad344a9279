"""`finetune stack`: ridge or boosted trees over runs' predictions and features, on the runs' own folds."""

from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from finetune.config.ensemble import StackConfig
from finetune.console import say, show_table
from finetune.ensemble.finish import finish, score_of
from finetune.ensemble.learners import Learned, fit_ridge, fit_trees, require_lightgbm
from finetune.ensemble.members import Members, gather_members
from finetune.ensemble.own_inputs import own_inputs
from finetune.ensemble.rows import shared_inputs
from finetune.ensemble.splits import Blocks, Splits
from finetune.errors import UserError
from finetune.metrics import as_loss
from finetune.predict.combiner import Combiner, inputs_of
from finetune.predict.features import feature_names
from finetune.runs.places import FINAL
from finetune.runs.run import Run


def stack(config: StackConfig) -> Run:
    started = perf_counter()
    if config.method == "lightgbm":
        require_lightgbm()
    members = gather_members(config.runs, config.out, config.metric)
    if config.features.lengths is None:
        config = replace(config, features=replace(config.features, lengths=shared_inputs(members, members.runs).text))
    own, splits = own_inputs(config, members), Splits.of(members)
    names = [*map(str, members.runs), *feature_names(config.features)]
    say(f"Stacking {len(members.runs):,} runs and {own.values.shape[1]} features with {config.method}.")
    models = {name: _fit(config, members, own.values, splits, blocks) for name, blocks in splits.models()}
    key, amounts = _influence(models[FINAL])
    influence = {name: dict(zip(members.targets, row, strict=True)) for name, row in zip(names, amounts, strict=True)}
    say("Coefficients:" if key == "weights" else "Share of the trees' splits:")
    show_table(
        ["input", *members.targets], [(name, *row) for name, row in zip(names, amounts, strict=True) if any(row)]
    )
    best = min((score_of(members, each) for each in members.predictions), key=partial(as_loss, members.metric))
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
