"""`finetune stack`: ridge or boosted trees over runs' predictions and features, on the runs' own folds.

A member's prediction can only ever raise the result. Otherwise a member that merely predicts its training mean would
give the held-out fold's mean away: the lower the one, the higher the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import numpy as np

from finetune.config.ensemble import LightGBM, StackConfig
from finetune.console import say, show_table
from finetune.ensemble.combiner import Combiner, Tree, inputs_of
from finetune.ensemble.features import feature_names, own_inputs
from finetune.ensemble.finish import finish
from finetune.ensemble.members import Blocks, Members, Splits, gather_members, shared_inputs
from finetune.errors import UserError
from finetune.runs.files import FINAL
from finetune.runs.run import Run

# By chance, all folds may spread this many times as far as some of them.
_USUAL_REACH = 1.5

InnerSplits = Sequence[tuple[np.ndarray, np.ndarray]]
"""(rows fitted on, rows scored) within the training rows."""


@dataclass
class Learned:
    weights: np.ndarray  # [inputs]
    intercept: float
    trees: list[Tree] = field(default_factory=list)


def fit_ridge(
    inputs: np.ndarray,
    labels: np.ndarray,
    members: int,
    splits: InnerSplits,
    penalties: Sequence[float],
    reach: np.ndarray,
) -> Learned:
    """inputs: [rows, members + features]. The penalty with the least squared error over `splits` is taken.

    reach: each input's standard deviation over all the folds, which needs no labels.
    """
    if len(penalties) == 1:
        return _ridge_path(inputs, labels, members, penalties, reach)[0]
    errors = np.zeros(len(penalties))
    for fitted, held in splits:
        for place, model in enumerate(_ridge_path(inputs[fitted], labels[fitted], members, penalties, reach)):
            errors[place] += ((inputs[held] @ model.weights + model.intercept - labels[held]) ** 2).sum()
    return _ridge_path(inputs, labels, members, [penalties[int(errors.argmin())]], reach)[0]


def _ridge_path(
    inputs: np.ndarray, labels: np.ndarray, members: int, penalties: Sequence[float], reach: np.ndarray
) -> list[Learned]:
    from scipy.optimize import lsq_linear

    mean, spread = inputs.mean(0), inputs.std(0)
    varies = spread > 1e-9 * np.abs(mean)
    scale = np.where(varies, 1 / np.where(varies, spread, 1), 0)
    standard, unit = (inputs - mean) * scale, labels.std() or 1.0
    gram, moment = standard.T @ standard / len(labels), standard.T @ (labels - labels.mean()) / (len(labels) * unit)
    lowest = np.where(np.arange(len(mean)) < members, 0, -np.inf)
    # An input that hardly moves in these rows, as a weak member's within one fold, would get a huge weight. What it
    # moves by elsewhere is counted as its noise.
    gram += np.diag(np.maximum((reach * scale) ** 2 - _USUAL_REACH**2, 0))
    path = []
    for penalty in penalties:
        # With gram + penalty = L L', the ridge loss is |L'w - inverse(L) moment|², whatever the number of rows.
        factor = np.linalg.cholesky(gram + penalty * np.eye(len(mean)))
        solved = lsq_linear(factor.T, np.linalg.solve(factor, moment), (lowest, np.inf), method="bvls").x
        weights = np.where(solved - lowest > 1e-12, solved, 0) * scale * unit
        path.append(Learned(weights, labels.mean() - mean @ weights))
    return path


def require_lightgbm() -> Any:
    try:
        import lightgbm
    except (ImportError, OSError) as error:  # OSError: it is installed, but OpenMP is not.
        raise UserError(f"method=lightgbm needs LightGBM ({error}). Install it: pip install lightgbm") from None
    return lightgbm


def fit_trees(inputs: np.ndarray, labels: np.ndarray, members: int, splits: InnerSplits, settings: LightGBM) -> Learned:
    """Boosted trees, as many as lower the squared error over `splits`."""
    lightgbm = require_lightgbm()
    parameters = {
        "objective": "regression",
        "learning_rate": settings.lr,
        "num_leaves": settings.leaves,
        "min_data_in_leaf": settings.leaf_rows,
        "monotone_constraints": [int(index < members) for index in range(inputs.shape[1])],
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    # LightGBM holds labels in float32, and takes small gains for none.
    mean, unit = labels.mean(), labels.std() or 1.0
    table, count = lightgbm.Dataset(inputs, (labels - mean) / unit, free_raw_data=False), settings.trees
    if splits:
        stop = lightgbm.early_stopping(20, verbose=False)
        count = len(lightgbm.cv(parameters, table, count, folds=splits, callbacks=[stop])["valid l2-mean"])
    dumped = lightgbm.train(parameters, table, count).dump_model()["tree_info"]
    return Learned(np.zeros(inputs.shape[1]), mean, [_flat(each["tree_structure"], unit) for each in dumped])


def _flat(root: dict[str, Any], unit: float) -> Tree:
    tree: Tree = {"input": [], "threshold": [], "left": [], "right": [], "value": []}
    nodes = [root]
    for node in nodes:  # Grows as it is read.
        if "split_feature" in node:
            row = node["split_feature"], node["threshold"], len(nodes), len(nodes) + 1, 0.0
            nodes += [node["left_child"], node["right_child"]]
        else:
            row = -1, 0.0, 0, 0, float(node["leaf_value"] * unit)
        for column, value in zip(tree.values(), row, strict=True):
            column.append(value)
    return tree


def stack(config: StackConfig) -> Run:
    started = perf_counter()
    if config.method == "lightgbm":
        require_lightgbm()
    members = gather_members(config.runs, config.out, config.metric)
    if members.task.compares:
        if config.features.text_columns or config.features.columns:
            raise UserError("A stack of comparisons takes no features, which would favour a position. Remove them.")
        config = replace(config, features=replace(config.features, lengths=[]))
    elif config.features.lengths is None:
        swapped = members.data.swap  # Their lengths would make the order matter again.
        lengths = [name for name in shared_inputs(members, members.runs).text if name not in swapped]
        config = replace(config, features=replace(config.features, lengths=lengths))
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
    best = min((members.score(each) for each in members.predictions), key=members.metric.as_loss)
    say(f"The best single run scores {best:,.4f}.")
    pruned = {name: model.pruned() for name, model in models.items()}
    return finish(config, members, pruned, own, started=started, method=config.method, **{key: influence})


def _fit(config: StackConfig, members: Members, features: np.ndarray, splits: Splits, blocks: Blocks) -> Combiner:
    rows, count = splits.rows(blocks), len(members.runs)
    known = ~np.isnan(features[rows])
    fill = np.where(known, features[rows], 0).sum(0) / np.maximum(known.sum(0), 1)
    partners = members.task.order_when_swapped(members.data.swap_targets)
    learned: list[Learned] = []
    for target, name in enumerate(members.targets):
        labelled = rows[~np.isnan(members.truth[rows][:, [target, partners[target]]]).any(1)]
        if not len(labelled):
            raise UserError(f'All labels of "{name}" are in one fold, so a stack cannot be fitted without that fold.')
        # Two targets that trade places get the same fit, on the rows of both.
        both = sorted({target, partners[target]})
        inputs = np.vstack(
            [inputs_of(members.predictions[:, labelled, each], features[labelled], fill) for each in both]
        )
        labels = members.truth[labelled][:, both].T.ravel()
        if members.task.compares:  # In both orders, or a table where the first always wins would teach that.
            inputs, labels = np.vstack([inputs, 1 - inputs]), np.append(labels, 1 - labels)
        labelled = np.resize(labelled, len(labels))
        masks = [np.isin(splits.blocks[labelled], held) for _, held in splits.inner(blocks)]
        inner = [(np.flatnonzero(~held), np.flatnonzero(held)) for held in masks if held.any() and not held.all()]
        if config.method == "ridge":
            reach = inputs_of(members.predictions[:, :, both[0]], features, fill)[splits.blocks >= 0].std(0)
            learned.append(fit_ridge(inputs, labels, count, inner, config.ridge.penalty, reach))
        else:
            learned.append(fit_trees(inputs, labels, count, inner, config.lightgbm))
    weights = np.column_stack([each.weights for each in learned])
    intercept = np.array([each.intercept for each in learned])
    trees = [each.trees for each in learned] if config.method == "lightgbm" else []
    return Combiner(list(range(count)), weights, intercept, fill, trees)


def _influence(model: Combiner) -> tuple[str, list[list[float]]]:
    """Its name in metrics.json, and [inputs, targets] coefficients or shares of the splits."""
    if not model.trees:
        return "weights", model.weights.tolist()
    nodes = [np.concatenate([tree["input"] for tree in trees]) for trees in model.trees]
    counts = np.column_stack([np.bincount(each[each >= 0], minlength=len(model.weights)) for each in nodes])
    return "importances", (counts / np.maximum(counts.sum(0), 1)).tolist()
