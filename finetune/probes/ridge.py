"""Weighted ridge regression with a free intercept, from a feature map or from a kernel matrix.

One eigendecomposition serves every penalty and target. Each target gets the penalty with the lowest error on
held-out blocks of the training rows. A block is a group, or a set of duplicate texts. No refit is needed: with the hat
matrix H and the fit's residuals r, those of block b under a fit on all other rows are (I - H_bb)^-1 r_b.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from finetune.probes.stored_heads import CHUNK_ROWS, chunks

Features = Callable[[np.ndarray], np.ndarray]
"""Row numbers -> a new float64 array [rows, columns]. A long table is never in memory in this form all at once."""

# The default penalties, as multiples of a centred row's mean squared length.
_PENALTY_GRID = np.logspace(-4, 3, 22)


@dataclass
class Labels:
    """values: [rows, targets], NaN where missing. weights: [rows], all above 0. blocks: [rows], held out together."""

    values: np.ndarray
    weights: np.ndarray
    blocks: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray, targets: np.ndarray | slice = slice(None)) -> "Labels":
        return Labels(self.values[rows][:, targets], self.weights[rows], self.blocks[rows])

    def complete_parts(self) -> Iterator[tuple[np.ndarray, np.ndarray, "Labels"]]:
        """(rows, targets, their labels), for each set of targets that is labelled on the same rows."""
        known = ~np.isnan(self.values.T)
        patterns: dict[bytes, list[int]] = {}
        for target, pattern in enumerate(known):
            patterns.setdefault(pattern.tobytes(), []).append(target)
        for targets in map(np.array, patterns.values()):
            if len(rows := np.flatnonzero(known[targets[0]])):
                yield rows, targets, self.take(rows, targets)


@dataclass
class Solution:
    """coefficients: [columns, targets], or for a kernel [rows, targets]. The others: [targets].

    `error` is the held-out squared error as a share of the labels' variance, and 0 where no block can be held out.
    """

    coefficients: np.ndarray
    intercept: np.ndarray
    penalty: np.ndarray
    error: np.ndarray


def fit_features(features: Features, labels: Labels, penalties: Sequence[float] | None) -> Solution:
    """Takes time linear in the larger of rows and columns."""
    count, width = len(labels), features(np.arange(1)).shape[1]
    if count <= width:
        columns = features(np.arange(count))
        solution = fit_kernel(columns @ columns.T, labels, penalties)
        solution.coefficients = columns.T @ solution.coefficients
        return solution
    merged = _empty(width, labels)
    for rows, targets, part in labels.complete_parts():
        _fill(merged, np.arange(width), targets, _primal(features, rows, part, penalties))
    return merged


def fit_kernel(kernel: np.ndarray, labels: Labels, penalties: Sequence[float] | None) -> Solution:
    merged = _empty(len(labels), labels)
    for rows, targets, part in labels.complete_parts():
        _fill(merged, rows, targets, _dual(kernel[np.ix_(rows, rows)], part, penalties))
    return merged


def _empty(columns: int, labels: Labels) -> Solution:
    targets = labels.values.shape[1]
    return Solution(np.zeros((columns, targets)), *np.zeros((3, targets)))


def _fill(merged: Solution, columns: np.ndarray, targets: np.ndarray, part: Solution) -> None:
    merged.coefficients[np.ix_(columns, targets)] = part.coefficients
    merged.intercept[targets], merged.penalty[targets], merged.error[targets] = part.intercept, part.penalty, part.error


def _centred(labels: Labels) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The weights' square roots [rows, 1], the labels' mean, and the centred labels times those roots."""
    roots = np.sqrt(labels.weights)[:, None]
    mean = np.average(labels.values, axis=0, weights=labels.weights)
    return roots, mean, roots * (labels.values - mean)


def _primal(features: Features, rows: np.ndarray, labels: Labels, penalties: Sequence[float] | None) -> Solution:
    roots, mean, values = _centred(labels)
    parts = list(chunks(np.arange(len(rows))))
    centre = sum(labels.weights[part] @ features(rows[part]) for part in parts) / labels.weights.sum()

    def weighted(part: np.ndarray) -> np.ndarray:
        return roots[part] * (features(rows[part]) - centre)

    gram, moments = np.zeros((len(centre), len(centre))), np.zeros((len(centre), len(mean)))
    for part in parts:
        columns = weighted(part)
        gram += columns.T @ columns
        moments += columns.T @ values[part]
    spectrum, axes = np.linalg.eigh(gram)
    spectrum, projected = spectrum.clip(0), axes.T @ moments
    penalty, error = _choose(lambda part: weighted(part) @ axes, spectrum, projected, labels, penalties)
    coefficients = axes @ (projected / (spectrum[:, None] + penalty))
    return Solution(coefficients, mean - centre @ coefficients, penalty, error)


def _dual(kernel: np.ndarray, labels: Labels, penalties: Sequence[float] | None) -> Solution:
    """Overwrites `kernel`."""
    roots, mean, values = _centred(labels)
    shares = labels.weights / labels.weights.sum()
    centre = kernel @ shares
    kernel -= centre
    kernel -= (centre - centre @ shares)[:, None]
    kernel *= roots
    kernel *= roots.T
    spectrum, axes = np.linalg.eigh(kernel)
    spectrum, rotated = spectrum.clip(0), axes.T @ values
    lengths = np.sqrt(spectrum)
    penalty, error = _choose(lambda part: axes[part] * lengths, spectrum, lengths[:, None] * rotated, labels, penalties)
    coefficients = roots * (axes @ (rotated / (spectrum[:, None] + penalty)))
    # They sum to 0, which is what lets prediction use the kernel uncentred. A small penalty magnifies the rounding.
    coefficients -= shares[:, None] * coefficients.sum(axis=0)
    return Solution(coefficients, mean - centre @ coefficients, penalty, error)


def _choose(
    basis: Features, spectrum: np.ndarray, projected: np.ndarray, labels: Labels, penalties: Sequence[float] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each target's best penalty and its error. The columns of `basis` are orthogonal, of squared length `spectrum`."""
    roots, _, values = _centred(labels)
    total = labels.weights.sum()
    scale = spectrum.sum() / total
    grid = np.array(penalties) if penalties else _PENALTY_GRID * (scale if scale > 1e-12 else 1.0)
    targets = values.shape[1]
    if np.ptp(labels.blocks) == 0:
        return np.full(targets, grid.max()), np.zeros(targets)
    # The intercept is one more column, with no penalty. The centred labels have no part along it.
    errors = held_out_errors(
        lambda part: np.hstack([basis(part), roots[part]]),
        np.hstack([1 / (spectrum + grid[:, None]), np.full((len(grid), 1), 1 / total)]),
        np.vstack([projected, np.zeros(targets)]),
        values,
        labels.blocks,
    )
    variance = np.square(values).sum(axis=0)
    return grid[errors.argmin(axis=0)], errors.min(axis=0) / np.where(variance > 0, variance, 1)


def held_out_blocks(texts: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Each row's block, from the keys of its text and its group. Groups that share a text are one block."""
    texts = np.unique(texts, return_inverse=True)[1]
    if groups is None or np.ptp(groups) == 0:
        return texts
    from scipy.sparse import coo_array, csgraph

    size = len(texts) + groups.max() + 1
    links = coo_array((np.ones(len(texts)), (texts, len(texts) + groups)), shape=(size, size))
    joined = csgraph.connected_components(links, directed=False)[1][texts]
    # One stock answer can chain all groups together, and leave nothing to fit on.
    return joined if np.bincount(joined).max() <= len(texts) / 2 else groups


def held_out_errors(
    basis: Callable[[np.ndarray], np.ndarray],
    shrinkage: np.ndarray,
    projected: np.ndarray,
    labels: np.ndarray,
    blocks: np.ndarray,
) -> np.ndarray:
    """Summed squared errors [penalties, targets], where H = Q diag(shrinkage[p]) Q' and `basis(rows)` is Q[rows].

    shrinkage: [penalties, k]; projected: [k, targets], which is Q' labels; labels: [rows, targets]; blocks: [rows].
    """
    errors = np.zeros((len(shrinkage), labels.shape[1]))
    solutions = shrinkage.T[:, :, None] * projected[:, None]
    for rows in _equal_blocks(blocks):
        vectors = basis(rows.ravel())
        fitted = np.tensordot(vectors, solutions, axes=1)
        residuals = (labels[rows.ravel(), None] - fitted).reshape(*rows.shape, *errors.shape)
        held_out = _without_own_block(vectors.reshape(*rows.shape, -1), shrinkage, np.moveaxis(residuals, 2, 0))
        errors += [np.square(each).sum(axis=(0, 1)) for each in held_out]
    return errors


def _equal_blocks(blocks: np.ndarray) -> Iterator[np.ndarray]:
    """Row numbers [blocks, size], for a bounded number of blocks of one size at a time."""
    order = np.argsort(blocks, kind="stable")
    _, starts, sizes = np.unique(blocks[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        for some in chunks(starts[sizes == size], max(1, CHUNK_ROWS // size)):
            yield order[some[:, None] + np.arange(size)]


def _without_own_block(vectors: np.ndarray, shrinkage: np.ndarray, residuals: np.ndarray) -> Iterator[np.ndarray]:
    """vectors: [blocks, size, k]; residuals: [penalties, blocks, size, targets]. Yields each penalty's residuals."""
    _, size, k = vectors.shape
    if size == 1:
        leverage = shrinkage @ np.square(vectors[:, 0]).T
        yield from residuals / (1 - leverage)[:, :, None, None]
    elif size <= k:
        for factors, residual in zip(shrinkage, residuals, strict=True):
            half = vectors * np.sqrt(factors)
            yield np.linalg.solve(np.eye(size) - half @ half.swapaxes(1, 2), residual)
    else:
        # Woodbury's identity makes the system k x k, so that a large group costs time linear in its rows.
        across = vectors.swapaxes(1, 2)
        gram = across @ vectors
        for factors, residual in zip(shrinkage, residuals, strict=True):
            yield residual + vectors @ np.linalg.solve(np.diag(1 / factors) - gram, across @ residual)
