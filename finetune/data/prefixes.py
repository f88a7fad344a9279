"""Finding the tokens that sequences share from their start, which a causal model need compute only once."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

# A shorter prefix, in tokens or as a share of its sequence, does not repay looking its keys up.
_SHORTEST = 8
_SMALLEST_SHARE = 1 / 8


def sort_by_prefix(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sequences' order in a dictionary, and in that order, how many tokens each takes from the one before.

    No earlier sequence shares more with it than that one does. Each keeps at least its last token to itself.
    """
    words = [
        ids[start:stop].tobytes() for start, stop in zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
    ]
    order = sorted(range(len(words)), key=words.__getitem__)
    shared, opening = np.zeros(len(order), dtype=np.int64), _SHORTEST * ids.itemsize
    for place, (before, this) in enumerate(pairwise(order), start=1):
        if words[before][:opening] == words[this][:opening]:
            most = min(lengths[before], lengths[this] - 1)
            differs = np.frombuffer(words[before], ids.dtype, most) != np.frombuffer(words[this], ids.dtype, most)
            shared[place] = differs.argmax() if differs.any() else most
    shared[shared < np.maximum(_SHORTEST, _SMALLEST_SHARE * lengths[order])] = 0
    return np.array(order, dtype=np.int64), shared


@dataclass(frozen=True)
class Prefixes:
    """A pass as a tree whose nodes are the tokens that must be computed, on the host.

    Sequences are in dictionary order, and each adds the nodes for its tokens past those that it shares. So a node's
    descendants are the nodes right after it.
    """

    lengths: np.ndarray  # [sequences]
    shared: np.ndarray  # [sequences]
    paths: np.ndarray  # [tokens]: the nodes of one sequence after another
    node_of: np.ndarray  # [tokens]: the same, in the batch's own order
    token_of: np.ndarray  # [nodes]: a place in the batch that holds each node's token


def find_prefixes(ids: np.ndarray, lengths: np.ndarray) -> Prefixes | None:
    """For sequences laid end to end, or None if they share nothing."""
    starts = lengths.cumsum() - lengths
    order, shared = sort_by_prefix(ids, starts, lengths)
    if not shared.any():
        return None
    node_of, path, nodes = np.empty(len(ids), dtype=np.int64), order[:0], 0
    paths, tokens = [], []
    for start, length, taken in zip(starts[order], lengths[order], shared, strict=True):
        path = np.concatenate([path[:taken], np.arange(nodes, nodes + length - taken)])
        node_of[start : start + length] = path
        paths.append(path)
        tokens.append(np.arange(start + taken, start + length))
        nodes += length - taken
    return Prefixes(lengths[order], shared, np.concatenate(paths), node_of, np.concatenate(tokens))
