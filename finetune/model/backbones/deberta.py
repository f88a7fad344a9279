"""DeBERTa v1, v2 and v3 on flat tokens. Their stock attention ignores `AttentionInterface`, so this replaces it.

Projections are always called as modules: reading `.weight` would bypass LoRA and 4-bit layers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from finetune.model.attention.disentangled import distance_buckets, plain_attention
from finetune.model.attention.sequences import Sequences, in_compute_precision
from finetune.model.backbones.packed import PackedBackbone
from finetune.model.backbones.source import BackboneSource


def _project(attention: Any, hidden: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    """Query, key, value, position keys and position queries, each `[tokens or rows, heads, size]`."""
    heads = (attention.num_attention_heads, -1)
    if hasattr(attention, "in_proj"):  # DeBERTa v1.
        query, key, value = attention.in_proj(hidden).unflatten(1, heads).chunk(3, 2)
        query, value = query + attention.q_bias.view(heads), value + attention.v_bias.view(heads)
        pos_key = attention.pos_proj(table).unflatten(1, heads)
        pos_query = attention.pos_q_proj(table).unflatten(1, heads)
        return query, key, value, pos_key, pos_query
    if attention.share_att_key:
        # One product for tokens and table together: the table's own would be too small to fill a GPU.
        both, sizes = torch.cat(in_compute_precision(hidden, table)), [hidden.shape[0], table.shape[0]]
        query, pos_query = attention.query_proj(both).split(sizes)
        key, pos_key = attention.key_proj(both).split(sizes)
    else:
        query, pos_query = attention.query_proj(hidden), attention.pos_query_proj(table)
        key, pos_key = attention.key_proj(hidden), attention.pos_key_proj(table)
    return tuple(each.unflatten(1, heads) for each in (query, key, attention.value_proj(hidden), pos_key, pos_query))


class Deberta(PackedBackbone):
    buckets: Tensor

    def __init__(self, model: Any, source: BackboneSource) -> None:
        super().__init__(model, source)
        buckets = distance_buckets(model.encoder.max_relative_positions, getattr(model.encoder, "position_buckets", -1))
        self.register_buffer("buckets", buckets.to(model.device), persistent=False)

    @staticmethod
    def covers(config: Any) -> bool:
        """Whether the attention is the published one, with both position terms."""
        both_terms = set(config.pos_att_type or ()) == {"c2p", "p2c"}
        reach = config.max_relative_positions if config.max_relative_positions > 0 else config.max_position_embeddings
        # With a shorter reach, the logarithmic buckets would spread distances out instead of merging them.
        merges = reach >= 2 * getattr(config, "position_buckets", -1)
        return config.relative_attention and both_terms and merges and not getattr(config, "talking_head", False)

    def take_over(self) -> None:
        """The stock attention modules only lend their projections."""

    def why_not_fused(self, dtype: torch.dtype, device: torch.device) -> str | None:
        from finetune.model.attention import fused

        size = self.layers[0].attention.self.attention_head_size
        return None if fused.supports(size, dtype, device) else f"its head size is {size}"

    def level(self, name: str) -> int:
        return 1 if name.startswith("encoder.conv.") else 0

    def embed(self, ids: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        if self.source.config.type_vocab_size < 2:
            types = torch.zeros_like(types)
        return self.model.embeddings(input_ids=ids, position_ids=positions, token_type_ids=types)

    def shared(self, hidden: Tensor, positions: Tensor) -> list[Any]:
        return [(self.model.encoder.get_rel_embedding().to(self.stream), self.buckets)] * len(self.layers)

    @staticmethod
    def apply_layer(layer: Any, hidden: Tensor, shared: Any, sequences: Sequences) -> Tensor:
        attention, (table, buckets) = layer.attention.self, shared
        scale = (3 * attention.attention_head_size) ** -0.5
        if sequences.fused:
            from finetune.model.attention.fused import fused_attention

            table = attention.pos_dropout(table)
            query, key, value, pos_key, pos_query = in_compute_precision(*_project(attention, hidden, table))
            mixed = fused_attention(query, key, value, pos_key, pos_query, buckets, sequences.bounds, scale)
        else:
            # Short texts reach only the middle of the table.
            unused = max(0, len(table) // 2 - len(sequences.longest))
            table = attention.pos_dropout(table[unused : len(table) - unused])
            query, key, value, pos_key, pos_query = in_compute_precision(*_project(attention, hidden, table))
            dropout = attention.dropout.p if attention.training else 0.0
            mixed = plain_attention(query, key, value, pos_key, pos_query, buckets - unused, sequences, scale, dropout)
        hidden = layer.attention.output(mixed.flatten(1), hidden)
        return layer.output(layer.intermediate(hidden), hidden)

    def after_layer(self, index: int, before: Tensor, after: Tensor, positions: Tensor) -> Tensor:
        """deberta-v2-xlarge adds a convolution over the embeddings, which must not reach into the next text."""
        block = getattr(self.model.encoder, "conv", None)
        if index or block is None:
            return after
        conv, gap, tokens = block.conv, block.conv.padding[0], len(before)
        # Each token's own window, with what lies outside its text zeroed: shapes then depend on the tokens alone.
        windows = functional.pad(before, (0, 0, gap, gap)).unfold(0, 2 * gap + 1, 1)
        near = functional.pad(positions, (gap, gap), value=-2 * gap - 1).unfold(0, 2 * gap + 1, 1)
        inside = near - positions[:, None] == torch.arange(-gap, gap + 1, device=positions.device)
        windows = (windows * inside[:, None]).reshape(tokens, conv.groups, -1).transpose(0, 1)
        mixed = (windows @ conv.weight.view(conv.groups, -1, windows.shape[2]).mT).transpose(0, 1).flatten(1)
        return block.LayerNorm(after + ACT2FN[block.conv_act](block.dropout(mixed + conv.bias)))
