"""What the forward and backward kernels share: finding a tile, loading it, and its position scores.

A program owns one tile of tokens and walks over the other tiles of its text. Scores are symmetric in queries and
keys, so the same code serves whichever the program owns:

    score[a, b] = own[a]·other[b] + own[a]·own_table[b - a] + other[b]·other_table[a - b]

Block m of a table holds the distances 64 m + 1 to 64 m + 64. Tiles more than `near` apart are wholly past the reach,
and so are a table's first and last blocks, each of which repeats one row.
"""

import triton
import triton.language as tl

from finetune.model.attention.kernels.skew import TILE, pack, skew, tile_order, unpack

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def read_plan(plan, slot):
    """The text's first token, its length (0 for a spare slot), and which of its tiles this is."""
    return tl.load(plan + 3 * slot).to(tl.int64), tl.load(plan + 3 * slot + 1), tl.load(plan + 3 * slot + 2)


@triton.jit
def inside(tile, length):
    return tile_order() < length - tile * TILE


@triton.jit
def places(tile, length):
    """A tile's positions in its text. The last token repeats past the end, where the scores are masked."""
    return tl.minimum(tile_order() + tile * TILE, length - 1)


@triton.jit
def load_tile(text, stride, tile, length, size: tl.constexpr):
    return tl.load(text + (places(tile, length)[:, None] * stride + tl.arange(0, size)[None, :]))


@triton.jit
def store_tile(text, stride, tile, length, values):
    cells = (tile_order()[:, None] + tile * TILE) * stride + tl.arange(0, values.shape[1])[None, :]
    tl.store(text + cells, values, inside(tile, length)[:, None])


@triton.jit
def table_start(side, head, heads, near: tl.constexpr, size: tl.constexpr):
    """Where block 0 lies in `[2, heads, 2 * near + 2, 64, size]`. Side 0 meets the queries, side 1 the keys."""
    return ((side * heads + head) * (2 * near + 2) + near + 1) * TILE * size


@triton.jit
def load_block(table, block, size: tl.constexpr):
    return tl.load(table + ((tl.arange(0, TILE)[:, None] + block * TILE) * size + tl.arange(0, size)[None, :]))


@triton.jit
def band(tokens, block):
    """Each token's score with each distance of a table block, packed. fp16 keeps three more bits than bf16."""
    return pack(tl.dot(tokens, tl.trans(block)), tl.float32 if tokens.dtype == tl.float32 else tl.float16)


@triton.jit
def near_scores(own, other, own_left, own_block, other_table, offset, real_own, real_other, WIDE: tl.constexpr):
    """Unscaled scores, from two bands of the own tile and two blocks of the other tile's table."""
    dtype: tl.constexpr = tl.float32 if own.dtype == tl.float32 else tl.float16
    size: tl.constexpr = own.shape[1]
    if WIDE:
        window = tl.load(other_table + ((tl.arange(0, 2 * TILE)[:, None] + (offset - 1) * TILE) * size + tl.arange(0, size)[None, :]))
        left, right = tl.split(tl.permute(tl.reshape(tl.dot(other, tl.trans(window)), (TILE, 2, TILE)), (0, 2, 1)))
        theirs = skew(pack(left, dtype), pack(right, dtype))
    else:
        theirs = skew(band(other, load_block(other_table, offset - 1, size)), band(other, load_block(other_table, offset, size)))
    # Masking is cheapest here, where each side's tokens are rows of packed words.
    never: tl.constexpr = 0xFF800000FF800000 if dtype == tl.float32 else 0xFC00FC00
    theirs = tl.trans(unpack(tl.where(real_other[:, None], theirs, never), dtype))
    own_right = band(own, own_block)
    ours = skew(own_left, own_right)
    if real_own is not None:
        ours = tl.where(real_own[:, None], ours, never)
    bias = unpack(ours, dtype) + theirs
    return tl.dot(own, tl.trans(other), bias.to(tl.float32)), own_right


@triton.jit
def far_terms(own, own_table, other_table, block: tl.constexpr):
    """What all far tiles on one side share: a score per own token, and the opposite end of the other table."""
    size: tl.constexpr = own.shape[1]
    row_scores = tl.max(tl.dot(own, tl.trans(load_block(own_table, block, size))), 1)
    return row_scores, load_block(other_table, -1 - block, size)


@triton.jit
def far_scores(own, other, row_scores, other_end):
    return tl.dot(own, tl.trans(other), tl.dot(other_end, tl.trans(other))) + row_scores[:, None]
