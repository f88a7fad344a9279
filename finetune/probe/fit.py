"""Fit one head. Nothing here sees a row outside the model's training rows."""

import numpy as np

from finetune.config.probe import Head
from finetune.predict.probe_heads import Arrays, Inputs, chunks
from finetune.probe.kernel import fit_kernel_ridge, fit_svr
from finetune.probe.ridge import Labels, fit_features


def fit_head(head: Head, inputs: Inputs, rows: np.ndarray, labels: Labels, random: np.random.Generator) -> Arrays:
    """The arrays that `apply_head` needs. `labels` are those of `rows`."""
    scaling = _fit_scaling(head, inputs, rows)
    labels = Labels(labels.values, labels.weights / labels.weights.mean(), labels.blocks)

    def features(some: np.ndarray) -> np.ndarray:
        return inputs.scaled(head.kind, rows[some], scaling)

    match head.kind:
        case "ridge":
            ridge = fit_features(features, labels, head.penalty)
            fitted = {"coefficients": ridge.coefficients, "intercept": ridge.intercept, "penalty": ridge.penalty}
        case "kernel":
            fitted = fit_kernel_ridge(features, labels, head, random)
        case "svr":
            fitted = fit_svr(features, labels, head)
        case "span_mlp":
            from finetune.probe.span_mlp import fit_span_mlp

            numeric = len(scaling["mean"]) - inputs.embedded_columns(head.kind)
            fitted = fit_span_mlp(features, numeric, labels, head.mlp, random)
    return scaling | fitted


def _fit_scaling(head: Head, inputs: Inputs, rows: np.ndarray) -> Arrays:
    mean, spread = _moments(head, inputs, rows)
    split = inputs.embedded_columns(head.kind)
    numeric = np.arange(len(mean)) >= split
    # A dimension that only rounding moves, such as layer 0 of [CLS], must not be magnified into a signal.
    varies = spread > np.where(numeric, 1e-12 * abs(mean), 1e-5 * np.median(np.hypot(mean, spread)[:split]))
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=varies)
    if head.scaling == "unit" and head.kind != "span_mlp":
        mean[:split], scale[:split] = 0, 1
    if numeric.any() and head.kind != "span_mlp":
        # At unit variance among thousands of dimensions, a feature would be penalised into nothing.
        variance = np.square(spread * scale * varies)[:split].sum() or 1.0
        scale[split:] *= np.sqrt(head.feature_share * variance / numeric.sum())
    return {"mean": mean, "scale": scale}


def _moments(head: Head, inputs: Inputs, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, empty cells aside. Candidates share theirs, as they share the MLP."""
    count = mean = squares = np.zeros(inputs.columns(head.kind, rows[:1]).shape[-1])
    for some in chunks(rows):
        columns = inputs.columns(head.kind, some).reshape(-1, len(mean))
        empty = np.isnan(columns)
        added = len(columns) - empty.sum(axis=0)
        columns[empty] = 0
        own_mean = columns.sum(axis=0) / added.clip(1)
        columns -= own_mean
        columns[empty] = 0
        # Chan's rule for merging moments, in which a large mean does not cancel the variance's digits.
        share = added / (count + added).clip(1)
        squares = squares + np.einsum("ij,ij->j", columns, columns) + np.square(own_mean - mean) * count * share
        count, mean = count + added, mean + (own_mean - mean) * share
    return mean, np.sqrt(squares / count.clip(1))
