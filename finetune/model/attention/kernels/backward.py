"""The backward pass: two programs per tile and head, one for its queries and one for its keys and values.

Each recomputes its scores, so token gradients need no atomic additions. Only the tables' gradients do.
"""

import triton
import triton.language as tl

from finetune.model.attention.kernels.skew import TILE, as_words, pack, unpack, unskew
from finetune.model.attention.kernels.tables import add_to_block
from finetune.model.attention.kernels.tiles import (
    LOG2_E,
    band,
    far_scores,
    far_terms,
    inside,
    load_block,
    load_tile,
    near_scores,
    places,
    read_plan,
    store_tile,
    table_start,
)


@triton.jit(do_not_specialize=["tokens"])
def attend_backward(
    query, query_stride, query_head_stride,
    key, key_stride, key_head_stride,
    value, value_stride, value_head_stride,
    grad, grad_stride, grad_head_stride,
    tables, plan, log_sums, centres, query_grad, key_grad, value_grad, table_grads, tokens, scale,
    heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr, WIDE: tl.constexpr = 1, ROLE: tl.constexpr = 2, PACKED: tl.constexpr = 1, ORDER: tl.constexpr = 0,
):  # fmt: skip
    head = tl.program_id(0) % heads
    if ROLE == 2:
        start, length, tile = read_plan(plan, tl.program_id(0) // (2 * heads))
        role = tl.program_id(0) // heads % 2
    else:
        start, length, tile = read_plan(plan, tl.program_id(0) // heads)
        role: tl.constexpr = ROLE
    if length == 0:
        return
    query += start * query_stride + head * query_head_stride
    key += start * key_stride + head * key_head_stride
    value += start * value_stride + head * value_head_stride
    grad += start * grad_stride + head * grad_head_stride
    log_sums += head * tokens.to(tl.int64) + start
    centres += head * tokens.to(tl.int64) + start
    text = (start * heads + head) * size
    if role == 0:
        _walk(
            key, key_stride, value, value_stride, query, query_stride, grad, grad_stride,
            tables, log_sums, centres, key_grad + text, value_grad + text, table_grads,
            scale, head, tile, length, heads, size, near, 1, WIDE, PACKED, ORDER,
        )  # fmt: skip
    else:
        _walk(
            query, query_stride, grad, grad_stride, key, key_stride, value, value_stride,
            tables, log_sums, centres, query_grad + text, None, table_grads,
            scale, head, tile, length, heads, size, near, 0, WIDE, PACKED, ORDER,
        )  # fmt: skip


@triton.jit
def _walk(
    owns, own_stride, own_mates, own_mate_stride, others, other_stride, other_mates, other_mate_stride,
    tables, log_sums, centres, own_grads, value_grads, table_grads,
    scale, head, tile, length, heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr, keys: tl.constexpr, WIDE: tl.constexpr, PACKED: tl.constexpr, ORDER: tl.constexpr,
):  # fmt: skip
    """One tile's gradients. A key's mate is its value, and a query's is its output's gradient."""
    own_table = tables + table_start(keys, head, heads, near, size)
    other_table = tables + table_start(1 - keys, head, heads, near, size)
    table_grad = table_grads + table_start(keys, head, heads, near, size)
    own = load_tile(owns, own_stride, tile, length, size)
    own_mate = load_tile(own_mates, own_mate_stride, tile, length, size)
    terms = _load_terms(log_sums, centres, tile, length)
    count = tl.cdiv(length, TILE)
    first, stop = tl.maximum(tile - near, 0), tl.minimum(tile + near + 1, count)

    own_grad = tl.zeros((TILE, size), tl.float32)
    value_grad = tl.zeros((TILE, size), tl.float32)
    own_left = load_block(own_table, first - tile - 1, size)
    left = band(own, own_left)
    left_grad = tl.zeros_like(left)
    if PACKED:
        own_left = as_words(own_left)
    for step in tl.range(first, stop, num_stages=2):
        other = load_tile(others, other_stride, step, length, size)
        other_mate = load_tile(other_mates, other_mate_stride, step, length, size)
        own_right = load_block(own_table, step - tile, size)
        scores, left = near_scores(own, other, left, own_right, other_table, tile - step, inside(tile, length), inside(step, length), WIDE)
        score_grad, value_grad = _through_softmax(
            scores, own_mate, other_mate, value_grad, terms, log_sums, centres, scale, step, length, keys
        )
        right_grad = pack(score_grad, own.dtype)
        if ORDER == 0:
            own_grad = tl.dot(unpack(right_grad, own.dtype), other, own_grad)
        band_grad = unpack(unskew(left_grad, right_grad), own.dtype)
        if ORDER == 1:
            own_grad = tl.dot(unpack(right_grad, own.dtype), other, own_grad)
        if ORDER != 1:
            add_to_block(table_grad, step - tile - 1, tl.dot(tl.trans(band_grad), own))
        if ORDER == 2:
            own_grad = tl.dot(unpack(right_grad, own.dtype), other, own_grad)
        if PACKED:
            own_grad = tl.dot(band_grad, unpack(own_left, own.dtype), own_grad)
            own_left = as_words(own_right)
        else:
            own_grad = tl.dot(band_grad, own_left, own_grad)
            own_left = own_right
        if ORDER == 1:
            add_to_block(table_grad, step - tile - 1, tl.dot(tl.trans(band_grad), own))
        left_grad = right_grad
    if PACKED:
        own_left = unpack(own_left, own.dtype)
    band_grad = unpack(unskew(left_grad, tl.zeros_like(left)), own.dtype)
    own_grad = _through_band(band_grad, own, own_grad, own_left, table_grad, stop - tile - 1)

    for after in tl.static_range(2):
        begin, end = (stop, count) if after else (0, first)
        if begin < end:
            row_scores, other_end = far_terms(own, own_table, other_table, near if after else -near - 1)
            row_scores = tl.where(inside(tile, length), row_scores, float("-inf"))
            row_grad = tl.zeros((TILE,), tl.float32)
            for step in range(begin, end):
                other = load_tile(others, other_stride, step, length, size)
                other_mate = load_tile(other_mates, other_mate_stride, step, length, size)
                scores = far_scores(own, other, row_scores, other_end)
                if after:
                    scores = tl.where(inside(step, length)[None, :], scores, float("-inf"))
                score_grad, value_grad = _through_softmax(
                    scores, own_mate, other_mate, value_grad, terms, log_sums, centres, scale, step, length, keys
                )
                own_grad = tl.dot(score_grad.to(own.dtype), other, own_grad)
                row_grad += tl.sum(score_grad, 1)
            band_grad = tl.where(tl.arange(0, TILE)[None, :] == 0, row_grad[:, None], 0.0).to(own.dtype)
            rows = load_block(own_table, near if after else -near - 1, size)
            own_grad = _through_band(band_grad, own, own_grad, rows, table_grad, near if after else -near - 1)

    store_tile(own_grads, heads * size, tile, length, own_grad * scale)
    if keys:
        store_tile(value_grads, heads * size, tile, length, value_grad)


@triton.jit
def _load_terms(log_sums, centres, tile, length):
    return tl.load(log_sums + places(tile, length)), tl.load(centres + places(tile, length))


@triton.jit
def _through_softmax(
    scores, own_mate, other_mate, value_grad, terms, log_sums, centres, scale, step, length, keys: tl.constexpr,
):  # fmt: skip
    """The scaled scores' gradient, and the values' gradient so far."""
    log_sum, centre = _load_terms(log_sums, centres, step, length) if keys else terms
    axis: tl.constexpr = 0 if keys else 1
    weights = tl.exp2(scores * (scale * LOG2_E) - tl.expand_dims(log_sum, axis))
    if keys:
        value_grad = tl.dot(weights.to(other_mate.dtype), other_mate, value_grad)
    centre = tl.broadcast_to(tl.expand_dims(centre, axis), (TILE, TILE))
    return weights * tl.dot(own_mate, tl.trans(other_mate), centre), value_grad


@triton.jit
def _through_band(band_grad, own, own_grad, rows, table_grad, block):
    """Pass the gradient of `own @ rows.T` on to both."""
    add_to_block(table_grad, block, tl.dot(tl.trans(band_grad), own))
    return tl.dot(band_grad, rows, own_grad)
