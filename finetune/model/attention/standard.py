"""Ordinary attention on packed texts, behind transformers' `AttentionInterface`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from finetune.model.attention.sequences import Sequences, in_compute_precision

NAME = "finetune_packed"


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    sequences: Sequences,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query, key, value: `[1, heads, tokens, size]`. The result: `[1, tokens, heads, size]`.

    A token sees those less than `sliding_window` away.
    """
    causal = bool(getattr(module, "is_causal", False))
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in in_compute_precision(query, key, value))
    if (shared := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(shared, 1), value.repeat_interleave(shared, 1)

    if sequences.fused:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        reach = sliding_window - 1 if sliding_window else -1
        bounds, longest, window = sequences.bounds, sequences.longest.shape[0], (reach, 0 if causal else reach)
        output: Any = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, scale=scaling, window_size=window
        )
        return output[None], None

    def attend(q: Tensor, k: Tensor, v: Tensor, real: Tensor | None) -> Tensor:
        length = q.shape[2]
        if not softcap and (not sliding_window or length <= sliding_window):
            # Padding comes last, where causal attention never looks.
            return functional.scaled_dot_product_attention(
                q, k, v, None if causal else real, dropout, is_causal=causal, scale=scaling
            )
        place = torch.arange(length, device=q.device)
        distance = place[:, None] - place
        seen = distance.abs() < (sliding_window or length)
        if causal:
            seen = seen & (distance >= 0)
        elif real is not None:
            seen = seen & (real | (distance == 0))  # A padded query must see something.
        if not softcap:
            return functional.scaled_dot_product_attention(q, k, v, seen, dropout, scale=scaling)
        scores = torch.tanh(q @ k.mT * (scaling / softcap)) * softcap
        return functional.dropout(scores.masked_fill(~seen, -torch.inf).softmax(-1), dropout) @ v

    return sequences.by_group(attend, query, key, value)[None], None


AttentionInterface.register(NAME, packed_attention)
