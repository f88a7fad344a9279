"""The forward pass: one program per tile of queries and head, with a running softmax over the keys."""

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
    near_scores,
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
    heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr, WIDE: tl.constexpr = 1,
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
    left = band(q, load_block(query_table, first - tile - 1, size))
    for other in tl.range(first, stop, num_stages=2):
        k = load_tile(key, key_stride, other, length, size)
        v = load_tile(value, value_stride, other, length, size)
        rows = load_block(query_table, other - tile, size)
        scores, left = near_scores(q, k, left, rows, key_table, tile - other, None, inside(other, length), WIDE)
        mixed, peak, total = _absorb(mixed, peak, total, scores, v, scale)

    for after in tl.static_range(2):
        begin, end = (stop, count) if after else (0, first)
        if begin < end:
            row_scores, key_end = far_terms(q, query_table, key_table, near if after else -near - 1)
            for other in range(begin, end):
                k = load_tile(key, key_stride, other, length, size)
                v = load_tile(value, value_stride, other, length, size)
                scores = far_scores(q, k, row_scores, key_end)
                if after:
                    scores = tl.where(inside(other, length)[None, :], scores, float("-inf"))
                mixed, peak, total = _absorb(mixed, peak, total, scores, v, scale)

    store_tile(output + (start * heads + head) * size, heads * size, tile, length, mixed / total[:, None])
    log_sums += head * tokens.to(tl.int64) + start + tile * TILE
    tl.store(log_sums + tile_order(), peak + tl.log2(total), inside(tile, length))


@triton.jit
def _absorb(mixed, peak, total, scores, v, scale):
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return tl.dot(weights.to(v.dtype), v, mixed * decay[:, None]), new_peak, total * decay + tl.sum(weights, 1)
