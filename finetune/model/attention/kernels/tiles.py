"""What the forward and backward kernels share: finding a tile, loading it, and its position scores.

A program owns one tile of tokens and walks over the other tiles of its text. Scores are symmetric in queries and
keys, so the same code serves whichever the program owns:

    score[a, b] = own[a]·other[b] + own[a]·own_table[b - a] + other[b]·other_table[a - b]

Block m of a table holds the distances 64 m + 1 to 64 m + 64. Tiles more than `near` apart are wholly past the reach,
and so are a table's first and last blocks, each of which repeats one row.
"""

# Triton reads annotations as part of a kernel's signature, so only constants carry them.
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from finetune.model.attention.kernels.skew import TILE, add_pairs, pack, skew, tile_order, unpack

LOG2_E = tl.constexpr(1.4426950408889634)
CACHED = tl.constexpr("")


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
def load_tile(text, stride, tile, length, size: tl.constexpr, cache: tl.constexpr = CACHED):
    return tl.load(text + (places(tile, length)[:, None] * stride + tl.arange(0, size)[None, :]), cache_modifier=cache)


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
def load_window(table, offset, size: tl.constexpr):
    """The two blocks that hold every distance to a tile `offset` tiles ahead."""
    rows = tl.arange(0, 2 * TILE)[:, None] + (offset - 1) * TILE
    return tl.load(table + (rows * size + tl.arange(0, size)[None, :]))


@triton.jit
def _pack_scores(scores, tokens):
    """Position scores travel as fp16 even for bf16 tokens: it has three more bits, and range enough for a logit."""
    return pack(scores, tl.float32 if tokens.dtype == tl.float32 else tl.float16)


@triton.jit
def band(tokens, block):
    """Each token's score with each distance of a table block, packed."""
    return _pack_scores(tl.dot(tokens, tl.trans(block)), tokens)


@triton.jit
def _unpack_scores(words, real):
    """Masking is cheapest here, where each side's tokens are rows of words. The constants are pairs of -inf."""
    wide: tl.constexpr = words.dtype == tl.uint64
    if real is not None:
        words = tl.where(real[:, None], words, 0xFF800000FF800000 if wide else 0xFC00FC00)
    return unpack(words, tl.float32 if wide else tl.float16)


@triton.jit
def other_term(other, window, real_other):
    """`other[b]·other_table[a - b]`, from the other table's window."""
    left, right = tl.split(tl.permute(tl.reshape(tl.dot(other, tl.trans(window)), (TILE, 2, TILE)), (0, 2, 1)))
    return tl.trans(_unpack_scores(skew(_pack_scores(left, other), _pack_scores(right, other)), real_other))


@triton.jit
def near_scores(own, other, theirs, last_band, block, real_own):
    """Unscaled scores, given `other_term`; and the own tile's band for `block`, which is the next `last_band`."""
    own_band = band(own, block)
    ours = _unpack_scores(skew(last_band, own_band), real_own)
    return tl.dot(own, tl.trans(other), add_pairs(ours, theirs).to(tl.float32)), own_band


@triton.jit
def far_terms(own, own_table, other_table, index):
    """What all far tiles on one side share: a score per own token, and the opposite end of the other table."""
    size: tl.constexpr = own.shape[1]
    row_scores = tl.max(tl.dot(own, tl.trans(load_block(own_table, index, size))), 1)
    return row_scores, load_block(other_table, -1 - index, size)


@triton.jit
def far_scores(own, other, row_scores, other_end, real_other):
    scores = tl.dot(own, tl.trans(other), tl.dot(other_end, tl.trans(other))) + row_scores[:, None]
    if real_other is not None:
        scores = tl.where(real_other[None, :], scores, float("-inf"))
    return scores
