"""The backward pass: two programs per tile and head, one for its queries and one for its keys and values.

Each recomputes its scores, so token gradients need no atomic additions. Only the tables' gradients do.
"""

# Triton reads annotations as part of a kernel's signature, so only constants carry them.
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from finetune.model.attention.kernels.skew import TILE, pack, unpack, unskew
from finetune.model.attention.kernels.tables import add_to_block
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
    heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr, hopper: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % heads
    start, length, tile = read_plan(plan, tl.program_id(0) // (2 * heads))
    if length == 0:
        return
    queries = (query + start * query_stride + head * query_head_stride, query_stride)
    keys = (key + start * key_stride + head * key_head_stride, key_stride)
    values = (value + start * value_stride + head * value_head_stride, value_stride)
    grads = (grad + start * grad_stride + head * grad_head_stride, grad_stride)
    terms = tl.where(tl.arange(0, 2)[None, :] == 0, log_sums, centres) + (head * tokens.to(tl.int64) + start)
    row = start.to(tl.int32) * heads + head
    if tl.program_id(0) // heads % 2 == 0:
        _walk(
            keys, values, queries, grads, terms, tables, key_grad, value_grad, table_grads,
            scale, head, row, tile, length, heads, size, near, hopper, side=1,
        )  # fmt: skip
    else:
        _walk(
            queries, grads, keys, values, terms, tables, query_grad, None, table_grads,
            scale, head, row, tile, length, heads, size, near, hopper, side=0,
        )  # fmt: skip


@triton.jit
def _walk(
    owns, own_mates, others, other_mates, terms, tables, own_grads, value_grads, table_grads,
    scale, head, row, tile, length,
    heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr, hopper: tl.constexpr, side: tl.constexpr,
):  # fmt: skip
    """The gradients of a tile of queries (side 0) or keys (side 1).

    A key's mate is its value, and a query's is its output's gradient. Each comes as a pointer and a stride.
    """
    own_table = tables + table_start(side, head, heads, near, size)
    other_table = tables + table_start(1 - side, head, heads, near, size)
    table_grad = table_grads + table_start(side, head, heads, near, size)
    count = tl.cdiv(length, TILE)
    first, stop = tl.maximum(tile - near, 0), tl.minimum(tile + near + 1, count)
    own_grad = tl.zeros((TILE, size), tl.float32)
    value_grad = tl.zeros((TILE, size), tl.float32)

    # Always true. The branch keeps what is loaded for the near tiles out of the registers afterwards.
    if first < stop:
        own = load_tile(owns[0], owns[1], tile, length, size)
        own_mate = load_tile(own_mates[0], own_mates[1], tile, length, size)
        own_terms = _load_terms(terms, tile, length)
        last_block = load_block(own_table, first - tile - 1, size)
        last_band = band(own, last_block)
        last_grad = tl.zeros_like(last_band)
        # Values hoisted out of this loop would not fit in the registers.
        for step in tl.range(first, stop, num_stages=2, disable_licm=True):
            other = load_tile(others[0], others[1], step, length, size)
            theirs = other_term(other, load_window(other_table, tile - step, size), inside(step, length))
            block = load_block(own_table, step - tile, size)
            if not hopper:
                # Ampere holds every operand in registers, so loading again beats keeping. The hint keeps the compiler
                # from merging the two loads.
                other = load_tile(others[0], others[1], step, length, size, ".cg")
            scores, last_band = near_scores(own, other, theirs, last_band, block, inside(tile, length))
            other_mate = load_tile(other_mates[0], other_mates[1], step, length, size)
            query_terms = _load_terms(terms, step, length) if side else own_terms
            grad, value_grad = _through_softmax(scores, own_mate, other_mate, value_grad, query_terms, scale, side)
            words = pack(grad, own.dtype)
            own_grad = tl.dot(unpack(words, own.dtype), other, own_grad)
            # This tile and the last one together hold all of the last block's distances.
            band_grad = unpack(unskew(last_grad, words), own.dtype)
            behind = step - tile - 1
            own_grad = _through_band(band_grad, own, own_grad, own_table, table_grad, behind, last_block, hopper)
            last_block, last_grad = block, words
        band_grad = unpack(unskew(last_grad, tl.zeros_like(last_grad)), own.dtype)
        own_grad = _through_band(band_grad, own, own_grad, own_table, table_grad, stop - tile - 1, last_block, hopper)

    for after in tl.static_range(2):
        begin, end = (stop, count) if after else (0, first)
        if begin < end:
            own = load_tile(owns[0], owns[1], tile, length, size)
            own_mate = load_tile(own_mates[0], own_mates[1], tile, length, size)
            own_terms = _load_terms(terms, tile, length)
            index = near if after else -near - 1
            row_scores, other_end = far_terms(own, own_table, other_table, index)
            row_scores = tl.where(inside(tile, length), row_scores, float("-inf"))
            row_grad = tl.zeros((TILE,), tl.float32)
            for step in range(begin, end):
                other = load_tile(others[0], others[1], step, length, size)
                other_mate = load_tile(other_mates[0], other_mates[1], step, length, size)
                query_terms = _load_terms(terms, step, length) if side else own_terms
                scores = far_scores(own, other, row_scores, other_end, inside(step, length) if after else None)
                grad, value_grad = _through_softmax(scores, own_mate, other_mate, value_grad, query_terms, scale, side)
                own_grad = tl.dot(grad.to(own.dtype), other, own_grad)
                row_grad += tl.sum(grad, 1)
            # Every distance in an end block has the same bucket, so the first can stand for them all.
            band_grad = tl.where(tl.arange(0, TILE)[None, :] == 0, row_grad[:, None], 0.0).to(own.dtype)
            end_block = load_block(own_table, index, size)
            own_grad = _through_band(band_grad, own, own_grad, own_table, table_grad, index, end_block, hopper)

    text = row.to(tl.int64) * size
    store_tile(own_grads + text, heads * size, tile, length, own_grad * scale)
    if side:
        store_tile(value_grads + text, heads * size, tile, length, value_grad)


@triton.jit
def _load_terms(terms, tile, length):
    """Each query's log-sum-exp and centre. Loaded apart, they would be fetched again by every thread that uses them."""
    return tl.split(tl.load(terms + places(tile, length)[:, None]))


@triton.jit
def _through_softmax(scores, own_mate, other_mate, value_grad, query_terms, scale, side: tl.constexpr):
    """The scaled scores' gradient, and the values' gradient so far."""
    log_sum, centre = tl.expand_dims(query_terms[0], 1 - side), tl.expand_dims(query_terms[1], 1 - side)
    centred = tl.dot(own_mate, tl.trans(other_mate), tl.broadcast_to(centre, (TILE, TILE)))
    weights = tl.exp2(scores * (scale * LOG2_E) - log_sum)
    if side:
        value_grad = tl.dot(weights.to(other_mate.dtype), other_mate, value_grad)
    return weights * centred, value_grad


@triton.jit
def _through_band(band_grad, own, own_grad, table, table_grad, index, block, hopper: tl.constexpr):
    """Pass the gradient of `own @ block.T` on to both. Only Hopper has the registers to keep `block`."""
    if not hopper:
        own_grad = tl.dot(band_grad, load_block(table, index, own.shape[1]), own_grad)
    add_to_block(table_grad, index, tl.dot(tl.trans(band_grad), own))
    if hopper:
        own_grad = tl.dot(band_grad, block, own_grad)
    return own_grad
