"""Ordinary attention on packed texts, behind transformers' `AttentionInterface`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from finetune.model.attention.sequences import Sequences, for_each_head, in_compute_precision
from finetune.model.attention.tree import Tree, look_up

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
    heads = query.shape[1]

    if sequences.fused:
        bounds = key_bounds = sequences.bounds
        if isinstance(sequences, Tree):
            # With fewer queries than keys, the kernel lines up the last of each.
            key, value = look_up(key, sequences.paths, heads), look_up(value, sequences.paths, heads)
            key_bounds = sequences.path_bounds
        query, key, value = (for_each_head(each, heads).contiguous() for each in (query, key, value))
        reach = sliding_window - 1 if sliding_window else -1
        longest, window = sequences.longest.shape[0], (reach, 0 if causal else reach)
        output: Any = varlen_attn(
            query, key, value, bounds, key_bounds, longest, longest, scale=scaling, window_size=window
        )
        return output[None], None

    def masked(q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> Tensor:
        if not softcap:
            return functional.scaled_dot_product_attention(q, k, v, seen, dropout, scale=scaling)
        scores = torch.tanh(q @ k.mT * (scaling / softcap)) * softcap
        return functional.dropout(scores.masked_fill(~seen, -torch.inf).softmax(-1), dropout) @ v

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
        return masked(q, k, v, seen)

    def attend_block(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None) -> Tensor:
        return attend(q, k, v, None) if seen is None else masked(q, k, v, seen)

    if isinstance(sequences, Tree):
        return sequences.by_block(attend_block, query, key, value, sliding_window)[None], None
    return sequences.by_group(attend, query, for_each_head(key, heads), for_each_head(value, heads))[None], None


AttentionInterface.register(NAME, packed_attention)
