"""Ridge regression's error on held-out blocks of rows, for many penalties, with no refit.

A block is a group, or a set of duplicate texts. With the hat matrix H and the fit's residuals r, the residuals of
block b under a fit on all other rows are (I - H_bb)^-1 r_b.
"""

from collections.abc import Callable, Iterator

import numpy as np

from finetune.predict.probe_heads import CHUNK_ROWS, chunks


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
