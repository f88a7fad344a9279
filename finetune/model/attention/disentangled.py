"""DeBERTa's disentangled attention on packed texts, in plain PyTorch.

    score[i, j] = scale * (q[i]·k[j] + q[i]·pos_key[b] + k[j]·pos_query[b]),  b = bucket(i - j)

(He et al. 2021, "DeBERTa", equation 4.) This version runs anywhere and is the fused kernel's reference.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from finetune.model.attention.sequences import Sequences

# Tokens in a block. A small one computes few needless distances, but a GPU pays for each launch.
_BLOCK = {"cpu": 64, "cuda": 256}
# A GPU's quick matrix products and attention need rows that start at multiples of this.
_ALIGNMENT = {"cpu": 1, "cuda": 8}
# A CPU takes as many heads at a time as keep about this many scores in its cache.
_CACHED_SCORES = 2**21


def distance_buckets(max_distance: int, log_buckets: int) -> Tensor:
    """The position-table row for each distance i - j from -reach to reach: `[2 * reach + 1]`, int32.

    It never decreases, and a distance beyond the reach shares the row at that end. With `log_buckets`
    (DeBERTa v2 and v3) the far distances share rows on a logarithmic scale.
    """
    distance = torch.arange(-max_distance, max_distance + 1)
    if log_buckets <= 0:
        return (distance + max_distance).clamp(max=2 * max_distance - 1).int()
    near = log_buckets // 2
    # float32 throughout: the pretrained weights were fitted to these roundings.
    share = torch.log(distance.abs().clamp(min=near) / near) / torch.log(torch.tensor((max_distance - 1) / near))
    far = (torch.ceil(share * (near - 1)).long() + near) * distance.sign()
    rows = torch.where(distance.abs() <= near, distance, far) + log_buckets
    return rows.clamp(0, 2 * log_buckets - 1).int()


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos_key: Tensor,
    pos_query: Tensor,
    buckets: Tensor,
    lengths: Sequences | Sequence[int],
    scale: float,
    dropout: float = 0.0,
) -> Tensor:
    """query, key, value and the result: `[tokens, heads, size]`. pos_key, pos_query: `[rows, heads, size]`."""
    sequences = lengths if isinstance(lengths, Sequences) else Sequences(buckets, lengths, fused=False)
    reach, longest = len(buckets) // 2, len(sequences.longest)
    # A text's last block and the rounding of widths each read a few distances past its length.
    farthest = longest + longest // _BLOCK[query.device.type] + _ALIGNMENT[query.device.type]
    rows = buckets[torch.arange(-farthest, farthest + 1, device=query.device).clamp(-reach, reach) + reach]
    rows = rows.clamp(0, len(pos_key) - 1)  # The tables need not hold those, since no score uses them.
    # Many distances share a row, so their gradients add up in float32.
    both = torch.cat([pos_key, pos_query]).to(torch.promote_types(query.dtype, torch.float32)) * scale
    tables = both.index_select(0, torch.cat([rows.flip(0), rows + len(pos_key)])).to(query.dtype)
    tables = tables.unflatten(0, (2, -1)).transpose(1, 2).contiguous()

    def attend(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None) -> Tensor:
        heads = max(1, _CACHED_SCORES // (q.shape[0] * q.shape[2] ** 2))
        if not q.is_cpu or heads >= q.shape[1]:
            return attend_heads(q, k, v, tables, real)
        pieces = zip(*(each.split(heads, 1) for each in (q, k, v, tables)), strict=True)
        return torch.cat([attend_heads(q, k, v, table, real) for q, k, v, table in pieces], 1)

    def attend_heads(q: Tensor, k: Tensor, v: Tensor, tables: Tensor, real: Tensor | None) -> Tensor:
        bias = _PositionScores.apply(q, k, tables, real)
        if q.is_cpu and bias.requires_grad:
            # SDPA has no fused CPU kernel for a bias that needs a gradient, and its fallback makes more copies.
            scores = bias.baddbmm_(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale)
            return functional.dropout(scores.softmax(-1), dropout).unflatten(0, q.shape[:2]) @ v
        return functional.scaled_dot_product_attention(q, k, v, bias.unflatten(0, q.shape[:2]), dropout, scale=scale)

    return sequences.by_group(attend, query, key, value)


class _PositionScores(torch.autograd.Function):
    """Both position terms, `[count * heads, length, length]`, with minus infinity at padded keys.

    q, k: `[count, heads, length, size]`. tables: `[2, heads, distances, size]`, what queries and then keys are scored
    against, by how far ahead the other token lies. A block of tokens is multiplied by the distances that it can reach.
    Each token's scores then start one column before those of the token above, which a view's strides can express.
    """

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, tables: Tensor, real: Tensor | None) -> Tensor:
        count, heads, length, _ = q.shape
        context.save_for_backward(q, k, tables)
        pitch, blocks = _aligned(length, q), _Blocks(q, tables)
        bias = q.new_empty(count * heads, length, pitch)
        if pitch > length:
            bias[..., length:] = 0  # A GPU's attention loads whole aligned rows.
            bias = bias[..., :length]
        scores, mask = bias.unflatten(0, (count, heads)), None if real is None else real.to(q.dtype).log()
        for term, (tokens, table) in enumerate(zip((q, k), tables, strict=True)):
            tokens = _by_head(tokens)
            for part, window in blocks.slices:
                found = blocks.by_token(tokens[:, part].flatten(1, 2) @ table[:, window].mT)
                if term:
                    scores[..., part].add_(found.mT)
                elif mask is None:
                    scores[:, :, part] = found
                else:
                    torch.add(found, mask, out=scores[:, :, part])
        return bias.detach()  # Autograd forbids changing in place a view that is made here.

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, tables = context.saved_tensors
        count, heads, _, _ = q.shape
        upstream, blocks = upstream.unflatten(0, (count, heads)), _Blocks(q, tables)
        # Every block overwrites the same band, so the corners stay zero.
        by_distance = q.new_zeros(heads, blocks.height * count, blocks.width)
        to_tokens, to_tables = [], torch.zeros_like(tables)
        for tokens, table, to_table, to_scores in zip((q, k), tables, to_tables, (upstream, upstream.mT), strict=True):
            tokens, pieces = _by_head(tokens), []
            for part, window in blocks.slices:
                block = tokens[:, part].flatten(1, 2)
                spread = by_distance[:, : block.shape[1]]
                blocks.by_token(spread).copy_(to_scores[:, :, part])
                pieces.append(spread @ table[:, window])
                to_table[:, window] += spread.mT @ block
            to_tokens.append(torch.cat(pieces, 1).unflatten(1, (-1, count)).permute(2, 0, 1, 3))
        return *to_tokens, to_tables, None


class _Blocks:
    """A group's tokens in blocks of one height, each with its window of the distances."""

    def __init__(self, q: Tensor, tables: Tensor) -> None:
        self.count, _, self.length, _ = q.shape
        self.height = math.ceil(self.length / math.ceil(self.length / _BLOCK[q.device.type]))
        self.width = _aligned(self.length + self.height - 1, q)
        lowest = tables.shape[2] // 2 - self.height + 1
        self.slices = [
            (slice(first, first + self.height), slice(lowest - first, lowest - first + self.width))
            for first in range(0, self.length, self.height)
        ]

    def by_token(self, scores: Tensor) -> Tensor:
        """A view of `[heads, rows * count, width]`, by distance, as `[count, heads, rows, length]`."""
        shape = (self.count, scores.shape[0], scores.shape[1] // self.count, self.length)
        strides = (self.width, scores.stride(0), self.count * self.width - 1, 1)
        return scores.as_strided(shape, strides, scores.storage_offset() + self.height - 1)


def _by_head(tokens: Tensor) -> Tensor:
    """`[count, heads, length, size]` to `[heads, length, count, size]`, where a block of all texts is one matrix."""
    tokens = tokens.permute(1, 2, 0, 3)
    return tokens if tokens.shape[2] == 1 else tokens.contiguous()


def _aligned(size: int, like: Tensor) -> int:
    return size + -size % _ALIGNMENT[like.device.type]
