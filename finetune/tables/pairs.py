"""Rows that a model reads as two inputs: the texts of a comparison, or two columns in both orders.

Comparisons also need folds of their own, since one text may be in many pairs.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from finetune.config.data import Data
from finetune.tables.copies import Prints


def model_inputs(rows: pd.DataFrame, data: Data, task: str) -> tuple[pd.DataFrame, Data]:
    """The table that a backbone reads, and how: `rows` themselves, or two adjacent inputs for each.

    Rows of a comparison that come without its second column are lone texts.
    """
    if task == "comparisons":
        first, second = data.text
        data = replace(data, text=data.text_columns[:-1], context=None)
    elif data.swap:
        first, second = data.swap
    else:
        return rows, data
    if second not in rows:
        return rows, data
    swapped = rows.assign(**{first: rows[second].array, second: rows[first].array})
    order = np.arange(2 * len(rows)).reshape(2, -1).T.ravel()
    return pd.concat([rows, swapped], ignore_index=True).take(order).reset_index(drop=True), data


def each_text(rows: pd.DataFrame, columns: list[str]) -> Prints:
    """The prints of the first column's texts, then of the second's, each as a row by itself."""
    return Prints.joined([Prints.of(rows, [name]) for name in columns])


def linked(texts: np.ndarray) -> np.ndarray:
    """texts: [pairs, 2], equal for copies. Gives the same number to pairs that a chain of shared texts joins."""
    from scipy.sparse import csgraph

    ends, graph = _graph(texts)
    return csgraph.connected_components(graph, directed=False)[1][ends[:, 0]]


def cut_graph(texts: np.ndarray, count: int) -> np.ndarray:
    """Each pair's fold, where shared texts join too many pairs for those to stay together.

    The texts are dealt out, each to the fold with room that holds most of its partners. A pair whose texts land in two
    folds gets -1: it is never scored, and only the other folds' models learn from it.
    """
    from scipy.sparse import csgraph

    ends, graph = _graph(texts)
    degrees = np.diff(graph.indptr)
    folds, loads, room = np.full(len(degrees), -1), np.zeros(count), 1.05 * degrees.sum() / count
    order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)[::-1]
    for _ in range(3):  # From the second round on, a text knows where all of its partners are.
        loads[:] = 0
        for text in order:
            partners = folds[graph.indices[graph.indptr[text] : graph.indptr[text + 1]]]
            pull = np.bincount(partners + 1, minlength=count + 1)[1:] + 1e-3
            folds[text] = fold = (pull * (1 - loads / room)).argmax()
            loads[fold] += degrees[text]
    first, second = folds[ends].T
    return np.where(first == second, first, -1)


def _graph(texts: np.ndarray) -> tuple[np.ndarray, Any]:
    from scipy.sparse import coo_array

    names, codes = np.unique(texts, return_inverse=True)
    ends = codes.reshape(texts.shape)
    both_ways = np.concatenate([ends, ends[:, ::-1]]).T.astype(np.int32)
    return ends, coo_array((np.ones(both_ways.shape[1]), both_ways), (len(names),) * 2).tocsr()
