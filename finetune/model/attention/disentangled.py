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
    distance = torch.arange(1 - longest, longest, device=query.device)
    by_distance = buckets[distance.clamp(-reach, reach) + reach].long()
    pos_key, pos_query = ((table * scale).permute(1, 2, 0) for table in (pos_key, pos_query))

    def attend(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None) -> Tensor:
        count, heads, length, _ = q.shape
        row = by_distance[longest - length : longest + length - 1]

        def term(content: Tensor, table: Tensor, row: Tensor) -> Tensor:
            """`[..., a, b]` is content[a] · table[row[length - 1 + b - a]]."""
            index = row.unfold(0, length, 1).flip(0).expand(heads, count, -1, -1)
            products = content.transpose(0, 1).flatten(1, 2) @ table
            return products.unflatten(1, (count, length)).gather(3, index).transpose(0, 1)

        bias = term(q, pos_key, row.flip(0)).add_(term(k, pos_query, row).mT)
        if real is not None:
            bias = bias.masked_fill(~real, -torch.inf)
        if q.is_cpu and bias.requires_grad:
            # SDPA has no fused CPU kernel for a bias that needs a gradient, and its fallback makes more copies.
            scores = torch.baddbmm(bias.flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale)
            return functional.dropout(scores.softmax(-1), dropout).unflatten(0, (count, heads)) @ v
        return functional.scaled_dot_product_attention(q, k, v, bias, dropout, scale=scale)

    return sequences.by_group(attend, query, key, value)
