"""The position tables, from buckets to distances, and their gradients, from distances back to buckets."""

# Triton reads annotations as part of a kernel's signature, so only constants carry them.
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from finetune.model.attention.kernels.skew import TILE, tile_order
from finetune.model.attention.kernels.tiles import table_start

GROUP = tl.constexpr(32)


@triton.jit
def _bucket(buckets, reach: tl.constexpr, side, distance):
    """A distance runs from the own token to the other, and a bucket is of query minus key."""
    return tl.load(buckets + reach + tl.minimum(tl.maximum(distance * (2 * side - 1), -reach), reach))


@triton.jit
def expand_block(table, stride, buckets, reach: tl.constexpr, side, block, expanded, size: tl.constexpr):
    rows = _bucket(buckets, reach, side, tile_order() + block * TILE + 1)
    dims = tl.arange(0, size)[None, :]
    values = tl.load(table + rows[:, None] * stride + dims)
    tl.store(expanded + (block * TILE + tl.arange(0, TILE)[:, None]) * size + dims, values)


@triton.jit
def add_to_block(table_grad, block, values):
    """Gradient blocks are stored in the order in which threads hold a tensor-core result: 16 bytes each, in turn."""
    size: tl.constexpr = values.shape[1]
    held = tl.permute(tl.reshape(values, (4, 2, 8, size // 8, 4, 2)), (3, 0, 2, 4, 1, 5))
    cells = table_grad + (tl.arange(0, TILE * size) + block * TILE * size)
    tl.atomic_add(cells, tl.reshape(held, (TILE * size,)), sem="relaxed")


@triton.jit
def _load_grad_block(table_grad, block, size: tl.constexpr):
    held = tl.load(table_grad + (tl.arange(0, TILE * size) + block * TILE * size))
    return tl.reshape(tl.permute(tl.reshape(held, (size // 8, 4, 8, 4, 2, 2)), (1, 4, 2, 0, 3, 5)), (TILE, size))


@triton.jit
def fold_tables(
    table_grads, buckets, pos_key_grad, pos_query_grad, scale,
    rows: tl.constexpr, reach: tl.constexpr, heads: tl.constexpr, size: tl.constexpr, near: tl.constexpr,
    span: tl.constexpr,
):  # fmt: skip
    """Sum the distances that share a bucket, for a group of buckets of one head and table. `span` is at least the
    number of blocks, and a power of two.
    """
    low, head, side = tl.program_id(0) * GROUP, tl.program_id(1), tl.program_id(2)
    # Buckets are monotonic in distance, so a block's two ends tell whether it holds any of ours.
    blocks = tl.minimum(tl.arange(0, span) - near - 1, near)
    one_end = _bucket(buckets, reach, side, blocks * TILE + 1)
    other_end = _bucket(buckets, reach, side, blocks * TILE + TILE)
    ours = (tl.maximum(one_end, other_end) >= low) & (tl.minimum(one_end, other_end) < low + GROUP)
    table_grad = table_grads + table_start(side, head, heads, near, size)
    row = low + tl.arange(0, GROUP)[:, None]
    total = tl.zeros((GROUP, size), tl.float32)
    for block in range(tl.min(tl.where(ours, blocks, near)), tl.max(tl.where(ours, blocks, -near - 2)) + 1):
        member = row == _bucket(buckets, reach, side, tile_order() + block * TILE + 1)[None, :]
        total = tl.dot(member.to(tl.float32), _load_grad_block(table_grad, block, size), total, "tf32")
    result = pos_key_grad if side == 0 else pos_query_grad
    tl.store(result + (row * heads + head) * size + tl.arange(0, size)[None, :], total * scale, row < rows)
