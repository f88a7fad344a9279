"""The attention sequences of a pass whose shared prefixes are computed once. A token sees its ancestors."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.data.batch import upload
from finetune.data.prefixes import Prefixes
from finetune.model.attention.sequences import CALL_COST, Sequences, for_each_head

# Looking up one key and value costs about as much as this many query-key pairs.
_KEY_COST = 32


class _Block(NamedTuple):
    """Neighbouring sequences that share a plain attention call. Its keys end with its own nodes."""

    nodes: int
    keys: np.ndarray
    branches: bool


class Tree(Sequences):
    """`bounds` and `lengths` describe the nodes that each sequence adds, and `longest` the whole sequences.

    Fused attention takes those nodes as the queries, and `paths`, cut at `path_bounds`, as the keys.
    """

    def __init__(self, prefixes: Prefixes, device: torch.device, fused: bool) -> None:
        own = prefixes.lengths - prefixes.shared
        host = {"paths": prefixes.paths, "node_of": prefixes.node_of, "token_of": prefixes.token_of}
        for name, sizes in (("bounds", own), ("path_bounds", prefixes.lengths)):
            host[name] = np.concatenate([[0], sizes.cumsum()]).astype(np.int32)
        sent = upload(host, device)
        super().__init__(sent["bounds"], own.tolist(), fused)
        self.longest = self.bounds.new_empty(int(prefixes.lengths.max()), 0)
        self.paths, self.path_bounds = sent["paths"], sent["path_bounds"]
        self.node_of, self.token_of = sent["node_of"], sent["token_of"]
        self._prefixes = prefixes
        self._masks: dict[int | None, list[Tensor | None]] = {}
        if fused:
            for tensor in (self.paths, self.path_bounds):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def by_block(
        self, attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, window: int | None
    ) -> Tensor:
        """Apply `attend(query, key, value, seen)`, on `[1, heads, length, size]`, to `[nodes, heads, size]`.

        `seen` is `[queries, keys]`, or None for a block that is one whole sequence.
        """
        if window not in self._masks:
            self._masks[window] = self._seen(window)
        index, sizes = self._keys["nodes"], [len(block.keys) for block in self._blocks]
        queries = query.split([block.nodes for block in self._blocks])
        keys, values = (look_up(each, index, query.shape[1]).split(sizes) for each in (key, value))
        outputs = [
            attend(*(each.transpose(0, 1)[None] for each in inputs), seen)[0].transpose(0, 1)
            for seen, *inputs in zip(self._masks[window], queries, keys, values, strict=True)
        ]
        return torch.cat(outputs)

    @cached_property
    def _blocks(self) -> list[_Block]:
        prefixes, call = self._prefixes, CALL_COST[self.bounds.device.type]
        blocks: list[_Block] = []
        waste = 0
        for path, shared in zip(self._host_paths, prefixes.shared.tolist(), strict=True):
            own = len(path) - shared
            if blocks:
                waste += own * (len(blocks[-1].keys) - shared + blocks[-1].nodes)
            if not blocks or waste > call + _KEY_COST * shared:
                blocks.append(_Block(own, path, shared > 0))
                waste = 0
            else:
                # What this sequence shares, the one before it has already brought in.
                blocks[-1] = _Block(blocks[-1].nodes + own, np.concatenate([blocks[-1].keys, path[shared:]]), True)
        return blocks

    @cached_property
    def _host_paths(self) -> list[np.ndarray]:
        return np.split(self._prefixes.paths, self._prefixes.lengths.cumsum()[:-1])

    @cached_property
    def _keys(self) -> dict[str, Tensor]:
        """For the keys of one block after another: the node, its position and its last descendant."""
        positions, lasts = np.empty((2, len(self.token_of)), dtype=np.int64)
        for path in self._host_paths:
            positions[path], lasts[path] = np.arange(len(path)), path[-1]
        nodes = np.concatenate([block.keys for block in self._blocks])
        return upload({"nodes": nodes, "positions": positions[nodes], "lasts": lasts[nodes]}, self.bounds.device)

    def _seen(self, window: int | None) -> list[Tensor | None]:
        sizes = [len(block.keys) for block in self._blocks]
        columns = (self._keys[name].split(sizes) for name in ("nodes", "positions", "lasts"))
        masks = []
        for block, nodes, positions, lasts in zip(self._blocks, *columns, strict=True):
            seen = None
            if block.branches:
                asking = nodes[-block.nodes :, None]
                seen = (nodes <= asking) & (asking <= lasts)
                if window:
                    seen &= positions > positions[-block.nodes :, None] - window
            masks.append(seen)
        return masks


def look_up(states: Tensor, nodes: Tensor, heads: int) -> Tensor:
    """Keys or values `[nodes, groups, size]` at `nodes`, for each of `heads`."""
    # The gradients of a node's many readers must add up in float32.
    found = (states.float() if states.requires_grad else states).index_select(0, nodes).to(states.dtype)
    return for_each_head(found, heads)
