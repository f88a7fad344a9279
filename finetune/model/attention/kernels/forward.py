"""The forward pass: one program per tile of queries and head, with a running softmax over the keys."""

# Triton reads annotations as part of a kernel's signature, so only constants carry them.
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from finetune.model.attention.kernels.skew import TILE, tile_order
from finetune.model.attention.kernels.tiles import (
    LOG2_E,
    band,
    far_scores,
    far_terms,
    inside,
    load_block,
    load_tile,
    load_window,
    near_scores,
    other_term,
    read_plan,
    store_tile,
    table_start,
)


@triton.jit(do_not_specialize=["tokens"])
def attend(
    query, query_stride, query_head_stride,
    key, key_stride, key_head_stride,
    value, value_stride, value_head_stride,
    tables, plan, output, log_sums, tokens, scale,
    heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % heads
    start, length, tile = read_plan(plan, tl.program_id(0) // heads)
    if length == 0:
        return
    key += start * key_stride + head * key_head_stride
    value += start * value_stride + head * value_head_stride
    query_table = tables + table_start(0, head, heads, near, size)
    key_table = tables + table_start(1, head, heads, near, size)
    q = load_tile(query + start * query_stride + head * query_head_stride, query_stride, tile, length, size)
    scale *= LOG2_E
    count = tl.cdiv(length, TILE)
    first, stop = tl.maximum(tile - near, 0), tl.minimum(tile + near + 1, count)

    mixed = tl.zeros((TILE, size), tl.float32)
    peak = tl.full((TILE,), float("-inf"), tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    last_band = band(q, load_block(query_table, first - tile - 1, size))
    for step in tl.range(first, stop, num_stages=2):
        k = load_tile(key, key_stride, step, length, size)
        window = load_window(key_table, tile - step, size)
        theirs = other_term(k, window, inside(step, length))
        block = load_block(query_table, step - tile, size)
        scores, last_band = near_scores(q, k, theirs, last_band, block, None)
        if size == TILE:
            scores = _hold_one_copy(scores, k, block, window)
        v = load_tile(value, value_stride, step, length, size)
        mixed, peak, total = _absorb(mixed, peak, total, scores, v, scale)

    for after in tl.static_range(2):
        begin, end = (stop, count) if after else (0, first)
        if begin < end:
            row_scores, key_end = far_terms(q, query_table, key_table, near if after else -near - 1)
            for step in range(begin, end):
                k = load_tile(key, key_stride, step, length, size)
                v = load_tile(value, value_stride, step, length, size)
                scores = far_scores(q, k, row_scores, key_end, inside(step, length) if after else None)
                mixed, peak, total = _absorb(mixed, peak, total, scores, v, scale)

    store_tile(output + (start * heads + head) * size, heads * size, tile, length, mixed / total[:, None])
    log_sums += head * tokens.to(tl.int64) + start + tile * TILE
    tl.store(log_sums + tile_order(), peak + tl.log2(total), inside(tile, length))


@triton.jit
def _hold_one_copy(scores, k, block, window):
    """`scores`, unchanged, at no cost: none of these conditions ever holds.

    Triton gives a second buffer to a load that feeds only matrix products, though these are done with theirs before
    the next load starts. Another use takes it away, and then three programs fit on an H100 multiprocessor, not two.
    """
    column = tl.arange(0, TILE)[None, :]
    left, right = tl.split(tl.permute(tl.reshape(window, (2, TILE, TILE)), (1, 2, 0)))
    tiles = (left, right, block, k)
    for i in tl.static_range(4):
        scores = tl.where(column >= TILE + i, tiles[i].to(tl.float32), scores)
    return scores


@triton.jit
def _absorb(mixed, peak, total, scores, v, scale):
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return tl.dot(weights.to(v.dtype), v, mixed * decay[:, None]), new_peak, total * decay + tl.sum(weights, 1)
