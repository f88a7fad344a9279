"""Sharing rows out between workers so that they finish together."""

import heapq

import numpy as np


def owners(costs: np.ndarray, workers: int) -> np.ndarray:
    """Each row's worker. The dearest row left goes to the worker with the least so far."""
    loads = [(0, worker) for worker in range(workers)]
    result = np.empty(len(costs), dtype=np.int64)
    for row in np.argsort(-costs, kind="stable"):
        load, worker = loads[0]
        result[row] = worker
        heapq.heapreplace(loads, (load + int(costs[row]), worker))
    return result
