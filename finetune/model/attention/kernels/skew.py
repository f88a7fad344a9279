"""Slide each row of a 64 × 64 tile by its own amount, without leaving the registers.

A tensor-core result spreads each row over four threads, two neighbouring columns at a time. Tiles list their
positions in the order of `tile_order`, which gives each of those threads one residue modulo 4. A slide is then a few
selects within a thread and one shuffle per pair of values. The reshapes here only name that arrangement, so they
compile to nothing; were the compiler to choose another, the result would be slower but the same.
"""

# Triton reads annotations as part of a kernel's signature, so only constants carry them.
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked,assignment"

import triton
import triton.language as tl

TILE = tl.constexpr(64)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def tile_order():
    """The position, from 0 to 63, that each row or column of a tile stands for.

    A thread's two rows, 8 apart in the tile, are 32 positions apart: their longest slide is known when compiling.
    """
    index = tl.arange(0, TILE)
    return ((index & 8) << 2) | ((index & 48) >> 1) | ((index & 1) << 2) | ((index & 6) >> 1)


@triton.jit
def pack(tile, dtype: tl.constexpr):
    """`[64, 64]` float32 as `[64, 32]` words of two `dtype` neighbours each, so that one instruction moves both."""
    low, high = tl.split(tl.reshape(tile, (TILE, TILE // 2, 2)))
    if dtype == tl.float32:
        words = low.to(tl.uint32, bitcast=True).to(tl.uint64) | (high.to(tl.uint32, bitcast=True).to(tl.uint64) << 32)
    elif INTERPRETED:
        low, high = low.to(dtype).to(tl.uint16, bitcast=True), high.to(dtype).to(tl.uint16, bitcast=True)
        words = low.to(tl.uint32) | (high.to(tl.uint32) << 16)
    else:
        # The same in one instruction. The compiler would round each half separately, with a much slower one.
        code: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == tl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
        words = tl.inline_asm_elementwise(code, "=r,f,f", [low, high], tl.uint32, is_pure=True, pack=1)
    return words


@triton.jit
def unpack(words, dtype: tl.constexpr):
    if dtype == tl.float32:
        pairs = tl.join(words.to(tl.uint32), (words >> 32).to(tl.uint32))
    else:
        pairs = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return tl.reshape(pairs, (TILE, TILE)).to(dtype, bitcast=True)


@triton.jit
def add_pairs(first, second):
    """`first + second`. The compiler would add fp16 values one at a time."""
    if INTERPRETED or first.dtype == tl.float32:
        total = first + second
    else:
        code: tl.constexpr = "add.rn.f16x2 $0, $1, $2;"
        total = tl.inline_asm_elementwise(code, "=r,r,r", [first, second], tl.float16, is_pure=True, pack=2)
    return total


@triton.jit
def skew(left, right):
    """From distances to positions: `result[a, b] = [left, right][a, b + 63 - a]`, all packed."""
    return _slide(left, right, tile_order()[:, None] ^ 63, 0)


@triton.jit
def unskew(left, right):
    """From positions to distances: `result[a, c] = [left, right][a, c + a + 1]`, all packed."""
    return _slide(left, right, tile_order()[:, None], 1)


@triton.jit
def _slide(left, right, shift, extra: tl.constexpr):
    """Slide by whole words within each thread, by the remaining half-words, and last from thread to thread."""
    words = _split(left) + _split(right)
    words = _drop_where((shift & 32) != 0, words, 4)
    words = _drop_where((shift & 16) != 0, words, 2)
    words = _drop_where((shift & 8) != 0, words, 1)
    rest = (shift & 7) + extra
    thread = tl.arange(0, 4)[None, :]
    halves = (((thread - rest) & 3) + rest) >> 2
    moved = ()
    for i in tl.static_range(8):
        moved += (_shuffle(_funnel(words[i], words[i + 1], halves), (thread + rest) & 3),)
    return _join(moved)


@triton.jit
def _drop_where(condition, words, count: tl.constexpr):
    kept = ()
    for i in tl.static_range(len(words) - count):
        kept += (tl.where(condition, words[i + count], words[i]),)
    return kept


@triton.jit
def _funnel(low, high, halves):
    """The word that starts 0, 1 or 2 half-words into `low, high`."""
    if low.dtype == tl.uint64:
        word = tl.where(halves == 1, (low >> 32) | (high << 32), tl.where(halves == 0, low, high))
    else:
        word = ((low.to(tl.uint64) | (high.to(tl.uint64) << 32)) >> (16 * halves).to(tl.uint64)).to(tl.uint32)
    return word


@triton.jit
def _shuffle(word, source):
    """`word[row, source[row, thread]]`, with the rows in the order in which a gather deals them to warps."""
    word = tl.gather(_swap_rows(word, 4, 2), _swap_rows(source, 4, 2), 1)
    return _swap_rows(word, 2, 4)


@triton.jit
def _swap_rows(word, outer: tl.constexpr, inner: tl.constexpr):
    return tl.reshape(tl.permute(tl.reshape(word, (outer, inner, 8, 4)), (1, 0, 2, 3)), (TILE, 4))


@triton.jit
def _split(words):
    """`[64, 32]` as the eight words that each thread holds of a row, in order of position: eight `[64, 4]`."""
    even, odd = tl.split(tl.permute(tl.reshape(words, (TILE, 2, 2, 2, 4)), (0, 4, 3, 1, 2)))
    w04, w26 = tl.split(even)
    w15, w37 = tl.split(odd)
    w0, w4 = tl.split(w04)
    w1, w5 = tl.split(w15)
    w2, w6 = tl.split(w26)
    w3, w7 = tl.split(w37)
    return w0, w1, w2, w3, w4, w5, w6, w7


@triton.jit
def _join(w):
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 3, 4, 2, 1)), (TILE, TILE // 2))
