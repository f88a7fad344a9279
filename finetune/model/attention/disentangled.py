"""DeBERTa's disentangled attention on packed texts, in plain PyTorch.

    score[i, j] = scale * (q[i]·k[j] + q[i]·pos_key[b] + k[j]·pos_query[b]),  b = bucket(i - j)

(He et al. 2021, "DeBERTa", equation 4.) This version runs anywhere and is the fused kernel's reference.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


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
    lengths: Sequence[int],
    scale: float,
    dropout: float = 0.0,
) -> Tensor:
    """query, key, value and the result: `[tokens, heads, size]`. pos_key, pos_query: `[rows, heads, size]`."""
    reach = len(buckets) // 2
    outputs = []
    for q, k, v in zip(*(each.transpose(0, 1).split(list(lengths), 1) for each in (query, key, value)), strict=True):
        heads, length, _ = q.shape
        place = torch.arange(length, device=q.device)
        row = buckets[(place[:, None] - place).clamp(-reach, reach) + reach].long()
        bias = (q @ pos_key.permute(1, 2, 0)).gather(2, row.expand(heads, -1, -1))
        bias = bias + (k @ pos_query.permute(1, 2, 0)).gather(2, row.T.expand(heads, -1, -1)).mT
        outputs.append(scaled_dot_product_attention(q[None], k[None], v[None], bias * scale, dropout, scale=scale)[0])
    return torch.cat(outputs, 1).transpose(0, 1)
