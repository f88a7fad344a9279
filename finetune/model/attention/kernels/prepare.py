"""The small jobs that come before a pass, in one launch: a short text's pass lasts only a few launches' time."""

# Triton reads annotations as part of a kernel's signature, so only constants carry them.
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from finetune.model.attention.kernels.skew import TILE
from finetune.model.attention.kernels.tables import expand_block
from finetune.model.attention.kernels.tiles import table_start

CHUNK = tl.constexpr(128)


@triton.jit(do_not_specialize=["sequences", "slots", "tokens"])
def prepare(
    pos_key, pos_key_stride, pos_key_head_stride,
    pos_query, pos_query_stride, pos_query_head_stride,
    buckets, bounds, tables, plan, sequences, slots, tokens,
    grad, grad_stride, grad_head_stride, output, centres, table_grads,
    reach: tl.constexpr, heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr,
):  # fmt: skip
    """Programs plan the texts, then expand the tables, then find the centres.

    Only the backward pass gives `grad` and what follows it. A query's centre, -output·grad, is what the softmax adds
    to the gradient of each of its weights.
    """
    blocks: tl.constexpr = 2 * near + 2
    job = tl.program_id(0) - sequences
    if job < 0:
        _plan_text(bounds, plan, tl.program_id(0), sequences, slots)
    elif job < 2 * heads * blocks:
        side, head, block = job // (heads * blocks), job // blocks % heads, job % blocks - near - 1
        start = table_start(side, head, heads, near, size)
        if side == 0:
            table, stride = pos_key + head * pos_key_head_stride, pos_key_stride
            expand_block(table, stride, buckets, reach, side, block, tables + start, size)
        else:
            table, stride = pos_query + head * pos_query_head_stride, pos_query_stride
            expand_block(table, stride, buckets, reach, side, block, tables + start, size)
        if grad is not None:
            tl.store(table_grads + start + block * TILE * size + tl.arange(0, TILE * size), 0.0)
    elif grad is not None:
        rows = (job - 2 * heads * blocks).to(tl.int64) * TILE + tl.arange(0, TILE)
        real = rows // heads < tokens
        dims = tl.arange(0, size)[None, :]
        grad_rows = grad + rows // heads * grad_stride + rows % heads * grad_head_stride
        grads = tl.load(grad_rows[:, None] + dims, real[:, None], 0.0).to(tl.float32)
        outputs = tl.load(output + rows[:, None] * size + dims, real[:, None], 0.0).to(tl.float32)
        tl.store(centres + rows % heads * tokens + rows // heads, -tl.sum(grads * outputs, 1), real)


@triton.jit
def _plan_text(bounds, plan, text, sequences, slots):
    """Give each of a text's tiles a slot. The longest texts go first, so that no slow program starts last."""
    start = tl.load(bounds + text)
    length = tl.load(bounds + text + 1) - start
    ahead, used = 0, 0
    for chunk in range(0, sequences, CHUNK):
        texts = chunk + tl.arange(0, CHUNK)
        lengths = tl.load(bounds + texts + 1, texts < sequences, 0) - tl.load(bounds + texts, texts < sequences, 0)
        tiles = tl.cdiv(lengths, TILE)
        ahead += tl.sum(tl.where((lengths > length) | ((lengths == length) & (texts < text)), tiles, 0))
        used += tl.sum(tiles)
    count = tl.cdiv(length, TILE)
    for chunk in range(0, count, CHUNK):
        tiles = chunk + tl.arange(0, CHUNK)
        entries = plan + 3 * (ahead + tiles)
        tl.store(entries, start, tiles < count)
        tl.store(entries + 1, length, tiles < count)
        tl.store(entries + 2, tiles, tiles < count)
    for spare in range(used + text, slots, sequences):
        tl.store(plan + 3 * spare + 1, 0)
