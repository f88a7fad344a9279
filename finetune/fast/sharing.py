"""Deciding whether a backbone reads a table's shared prefixes once, and proving that path against the plain one."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from finetune.data.batch import Batcher
from finetune.data.prefixes import find_prefixes
from finetune.fast.paths import rounding_of, run_sample, try_path
from finetune.model.attention.sequences import Sequences
from finetune.model.attention.tree import Tree
from finetune.model.backbones.packed import Backbone, PackedBackbone, shares_much
from finetune.runtime.device import Compute

NAME = "shared prefixes"

# A table that shares less of its tokens than this does not repay the check, or a second compilation.
_REPAYS_SHARING = 0.1

_SAMPLED_STEPS = 32


def share_prefixes(
    backbone: Backbone, batcher: Batcher, compute: Compute, layers: Sequence[int], start: int = 0
) -> list[str]:
    """Make `batcher` form its passes and batches around shared prefixes, if that is exact and repays.

    Call it after `speed_up`, with the `layers` that will be pooled. A backbone in training mode is checked with its
    gradients, from layer `start`. Returns the path's name if it is in use.
    """
    batcher.shared_cost = None
    if compute.fast == "off" or not isinstance(backbone, PackedBackbone) or not backbone.source.is_decoder:
        return []
    if batcher.shared_fraction < _REPAYS_SHARING:
        return []
    paths = (backbone.fused, backbone.call_layer)
    if paths not in backbone.shares_with:
        backbone.shares_with[paths] = _agrees(backbone, compute, start)
    if not backbone.shares_with[paths]:
        return []
    # A shared token still takes memory in each text: as a key and a value, and in each layer that is pooled.
    batcher.shared_cost = min(1, (1 + len(layers)) / 16)
    return [NAME]


def tokens_to_capture(backbone: PackedBackbone, batcher: Batcher, rows: int, budget: int, tokens: int) -> int:
    """The size of the largest CUDA graph, for steps of `rows` rows whose passes have up to `tokens` tokens.

    A graph holds its memory for good. So where large passes run as trees, graphs are kept to the small ones.
    """
    if batcher.shared_cost is None or tokens <= backbone.launch_tokens:
        return tokens
    random, count = np.random.default_rng(0), len(batcher.costs)
    steps = (random.choice(count, min(rows, count), replace=False) for _ in range(_SAMPLED_STEPS))
    batches = (batcher.batch(part, "cpu") for step in steps for part in batcher.passes(step, budget))
    as_trees = any(shares_much(batch) or len(batch.ids) > tokens for batch in batches)
    return backbone.launch_tokens if as_trees else tokens


def _agrees(backbone: PackedBackbone, compute: Compute, start: int) -> bool:
    layers = [min(start + 2, backbone.source.depth)]
    tokens, longest = (700, 200) if compute.on_gpu else (160, 48)
    sample = partial(run_sample, backbone, compute, tokens, start, layers, longest=longest)
    usual, backbone.call_stack = backbone.call_stack, partial(_alike, backbone, False)
    try:
        return try_path(
            NAME, backbone, "call_stack", partial(_alike, backbone, True), sample, rounding_of(backbone, compute)
        )
    finally:
        backbone.call_stack = usual


def _alike(
    backbone: PackedBackbone,
    once: bool,
    hidden: Tensor,
    positions: Tensor,
    sequences: Sequences,
    start: int,
    layers: Sequence[int],
) -> list[Tensor]:
    """`backbone.stack`, after the sequences are made to open with one rubric and then one of two sources."""
    lengths = np.array(sequences.lengths)
    number = np.arange(len(lengths)).repeat(lengths)
    place = np.concatenate([np.arange(length) for length in lengths])
    ids = np.select([place < 10, place < 0.7 * lengths[number]], [0, 1 + number % 2], 3 + number)
    prefixes = find_prefixes(ids, lengths)
    assert prefixes is not None, "The sample shares no prefix."
    tree = Tree(prefixes, hidden.device, backbone.fused)
    hidden = hidden[tree.token_of]
    if once:
        return backbone.stack_tree(hidden, positions[tree.token_of], tree, start, layers)
    return backbone.stack(hidden[tree.node_of], positions, sequences, start, layers)
