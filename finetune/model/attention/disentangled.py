"""DeBERTa's disentangled attention on packed texts, in plain PyTorch.

    score[i, j] = scale * (q[i]·k[j] + q[i]·pos_key[b] + k[j]·pos_query[b]),  b = bucket(i - j)

(He et al. 2021, "DeBERTa", equation 4.) This version runs anywhere and is the fused kernel's reference.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from finetune.model.attention.sequences import Sequences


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
    distance = torch.arange(longest - 1, -longest, -1, device=query.device)
    by_distance = buckets[distance.clamp(-reach, reach) + reach].long()
    pos_key, pos_query = (table.transpose(0, 1).contiguous() * scale for table in (pos_key, pos_query))

    def attend(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None) -> Tensor:
        count, heads, length, _ = q.shape
        # [..., i, j] is the table row for i - j. Both terms are laid out that way, so neither is transposed.
        row = by_distance[longest - length : longest + length - 1].unfold(0, length, 1).flip(0)
        row = row.expand(count * heads, -1, -1)
        bias = (q @ pos_key.mT).flatten(0, 1).gather(2, row).add_((pos_query @ k.mT).flatten(0, 1).gather(1, row))
        if real is not None:
            bias.masked_fill_(~real.expand(-1, heads, -1, -1).flatten(0, 1), -torch.inf)
        if q.is_cpu and bias.requires_grad:
            # SDPA has no fused CPU kernel for a bias that needs a gradient, and its fallback makes more copies.
            scores = bias.baddbmm_(q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale)
            return functional.dropout(scores.softmax(-1), dropout).unflatten(0, (count, heads)) @ v
        return functional.scaled_dot_product_attention(q, k, v, bias.unflatten(0, (count, heads)), dropout, scale=scale)

    return sequences.by_group(attend, query, key, value)
