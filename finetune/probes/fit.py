"""Fit one head: scaling, then ridge, kernel ridge or SVR. Nothing here sees a row outside the model's training rows."""

from dataclasses import replace

import numpy as np

from finetune.config.probes import Head
from finetune.metrics import METRICS
from finetune.probes.ridge import Features, Labels, Solution, fit_features, fit_kernel
from finetune.probes.stored_heads import Arrays, Inputs, chances, chunks, squared_distances

_GAMMAS = (1 / 16, 1 / 4, 1.0, 4.0)
# Each gamma costs an eigendecomposition, so they are compared on a sample of this many rows.
_GAMMA_ROWS = 1500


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
            from finetune.probes.span_mlp import fit_span_mlp

            numeric = len(scaling["mean"]) - inputs.embedded_columns(head.kind)
            fitted = fit_span_mlp(features, numeric, labels, head.mlp, random)
    return scaling | fitted


def fit_temperature(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """What a head's held-out scores are best divided by to become probabilities, and their log loss then.

    scores and labels: [rows, outputs]. The temperature comes back as an array of one, to be stored with the head.
    """
    metric = replace(METRICS["log_loss"], one_choice=True)
    grid = (scores.std() or 1) * np.geomspace(0.05, 50, 80)
    # As in Platt's scaling, one more row of each class keeps a few easy rows from making it overconfident.
    labels = (labels * len(labels) + 1) / (len(labels) + max(2, labels.shape[1]))
    losses = [metric.score(labels, chances(scores, each)) for each in grid]
    return grid[[np.argmin(losses)]], min(losses)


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


def fit_kernel_ridge(features: Features, labels: Labels, head: Head, random: np.random.Generator) -> Arrays:
    count = len(labels)
    gammas = np.array(head.gamma or _GAMMAS) * _unit_gamma(features, count)
    gamma = _choose_gamma(features, labels, gammas, head, random)
    exact = count <= head.exact_rows
    centres = _stored(features(np.arange(count) if exact else _sample(count, head.landmarks, random)))
    kernel = np.exp(-gamma * squared_distances(centres, centres))
    if exact:
        solution = fit_kernel(kernel, labels, head.penalty)
    else:
        solution = _nystrom(
            lambda rows: np.exp(-gamma * squared_distances(features(rows), centres)), kernel, labels, head
        )
    return _arrays(centres, gamma, solution.coefficients, solution.intercept) | {"penalty": solution.penalty}


def fit_svr(features: Features, labels: Labels, head: Head) -> Arrays:
    from sklearn.svm import SVR

    count, targets = labels.values.shape
    gamma = (head.gamma or [1.0])[0] * _unit_gamma(features, count)
    centres = _stored(features(np.arange(count)))
    # One matrix product for all targets is many times faster than libsvm's own kernel.
    kernel = np.exp(-gamma * squared_distances(centres, centres))
    coefficients, intercept = np.zeros((count, targets)), np.zeros(targets)
    for rows, columns, part in labels.complete_parts():
        among = kernel[np.ix_(rows, rows)]
        for target, values in zip(columns, part.values.T, strict=True):
            mean, spread = values.mean(), values.std() or 1.0
            model = SVR(kernel="precomputed", C=head.svr.c, epsilon=head.svr.epsilon)
            model.fit(among, (values - mean) / spread, sample_weight=part.weights)
            coefficients[rows[model.support_], target] = model.dual_coef_[0] * spread
            intercept[target] = model.intercept_[0] * spread + mean
    return _arrays(centres, gamma, coefficients, intercept)


def _stored(centres: np.ndarray) -> np.ndarray:
    """Centres are saved in float32, so the fit uses them rounded in the same way."""
    return centres.astype(np.float32).astype(np.float64)


def _arrays(centres: np.ndarray, gamma: float, coefficients: np.ndarray, intercept: np.ndarray) -> Arrays:
    return {
        "centres": centres.astype(np.float32),
        "gamma": np.array([gamma]),
        "coefficients": coefficients,
        "intercept": intercept,
    }


def _sample(count: int, most: int, random: np.random.Generator) -> np.ndarray:
    return np.sort(random.choice(count, min(count, most), replace=False))


def _unit_gamma(features: Features, count: int) -> float:
    """scikit-learn's gamma="scale": 1 / (columns x the variance of all values)."""
    moments = np.zeros(2)
    for rows in chunks(np.arange(count)):
        columns = features(rows)
        moments += columns.mean(axis=1).sum(), np.square(columns).mean(axis=1).sum()
    mean, square = moments / count
    return 1 / (columns.shape[1] * (square - mean**2)) if square > mean**2 else 1.0


def _choose_gamma(
    features: Features, labels: Labels, gammas: np.ndarray, head: Head, random: np.random.Generator
) -> float:
    if len(gammas) == 1:
        return gammas[0]
    rows = _sample(len(labels), _GAMMA_ROWS, random)
    columns = features(rows)
    distances = squared_distances(columns, columns)
    errors = [fit_kernel(np.exp(-gamma * distances), labels.take(rows), head.penalty).error.sum() for gamma in gammas]
    return gammas[np.argmin(errors)]


def _nystrom(to_landmarks: Features, among_landmarks: np.ndarray, labels: Labels, head: Head) -> Solution:
    """Ridge on the features whose inner products approximate the kernel, as coefficients on the landmarks."""
    spectrum, axes = np.linalg.eigh(among_landmarks)
    # Duplicate landmarks leave directions that hold only rounding error.
    kept = spectrum > 1e-10 * spectrum.max()
    whiten = axes[:, kept] / np.sqrt(spectrum[kept])
    # Computed once, since the solver reads every row three times.
    mapped = np.empty((len(labels), kept.sum()), dtype=np.float32)
    for rows in chunks(np.arange(len(labels))):
        mapped[rows] = to_landmarks(rows) @ whiten
    solution = fit_features(lambda rows: mapped[rows].astype(np.float64), labels, head.penalty)
    solution.coefficients = whiten @ solution.coefficients
    return solution
