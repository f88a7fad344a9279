"""The GPU memory that training takes, worked out from a backbone's shapes with no weights and no GPU."""

from bisect import bisect_right

import torch
from torch import nn

from finetune.config.training import TrainConfig
from finetune.model.adapters import adaptable_layers, adaptable_linears, target_modules
from finetune.model.backbones.packed import Backbone
from finetune.model.backbones.source import BackboneSource
from finetune.model.weight_sizes import weight_bytes
from finetune.training.trainable import lowest_trained_level

# What plain attention keeps for each pair of tokens in each head: scores, probabilities and masks.
_BYTES_A_SCORE = 7
# The rest of a card goes to CUDA itself and to fragmentation.
_USABLE = 0.9


def adapter_size(config: TrainConfig, source: BackboneSource) -> int:
    names = target_modules(source, config.adapter.modules, config.model.freeze_layers)
    return config.adapter.rank * sum(sum(source.skeleton.get_submodule(name).weight.shape) for name in names)


class Footprint:
    """Bytes under the adapter `kind`. `words` counts the distinct tokens in the texts, whose embeddings may train."""

    def __init__(self, config: TrainConfig, source: BackboneSource, kind: str, words: int) -> None:
        self._config, self._source, self._kind = config, source, kind
        self._dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
        layers = adaptable_layers(source.skeleton, source)
        # A layer keeps about what goes into and comes out of each product, and its norms' inputs in float32.
        products = sum(sum(each.weight.shape) for each in adaptable_linears(source)) / len(layers)
        parts = dict(layers[0].named_modules())
        normed = [parts.get(name.replace("_norm", "_proj")) for name in parts if name.endswith(("q_norm", "k_norm"))]
        in_heads = sum(each.out_features for each in normed if isinstance(each, nn.Linear))
        self._layer = products * self._dtype.itemsize + 4 * (2 * source.width + in_heads)
        self.held = weight_bytes(source, self._dtype, kind, frozen=kind != "none") + self._trained(words)

    def _trained(self, words: int) -> float:
        """What training adds: a gradient, AdamW's two averages, and the copies that some techniques keep."""
        config, source, train = self._config, self._source, self._config.train
        per_weight = 4 * (3 + bool(train.ema) + bool(train.awp.rate))
        if self._kind != "none":
            return (4 + per_weight) * adapter_size(config, source)
        lowest, table = lowest_trained_level(config.model), source.skeleton.get_input_embeddings().weight
        levels = Backbone(source.skeleton, source).levels().items()
        count = sum(weight.numel() for weight, level in levels if level >= lowest and weight is not table)
        rows = 0 if lowest else words * table.shape[1]
        half_copy = 0 if self._dtype == torch.float32 else 2
        return (per_weight + half_copy) * count + (4 + per_weight) * rows

    def _keeps_scores(self) -> bool:
        model, config = self._config.model, self._source.config
        dropout = model.dropout if model.attention_dropout is None else model.attention_dropout
        # fp16 is the precision of cards that are too old for DeBERTa's kernel.
        unfused = dropout or self._config.train.precision in ("fp16", "fp32") or self._config.fast == "off"
        relative = config.model_type.startswith("deberta") and unfused
        biased = config.model_type in ("t5", "mt5", "umt5", "mpnet")
        return bool(relative or biased or getattr(config, "attn_logit_softcapping", None))

    def peak(self, tokens: int, longest: int, checkpointing: bool = False) -> float:
        """During a pass over `tokens` tokens, in texts of at most `longest`."""
        source, layer = self._source, self._layer
        if self._keeps_scores():
            layer += _BYTES_A_SCORE * source.config.num_attention_heads * min(longest, source.position_limit or longest)
        depth = source.depth - self._config.model.freeze_layers
        # The layer that the backward pass is in holds gradients too.
        kept = depth * 4 * source.width + 2 * layer if checkpointing else (depth + 1) * layer
        return self.held + tokens * kept

    def longest_text(self, card: float, limit: int) -> int:
        """The most tokens up to `limit` that fit `card` bytes, with gradient checkpointing if there is any."""
        checkpointing = self._source.skeleton.supports_gradient_checkpointing
        lengths = range(1, limit + 1)
        return bisect_right(lengths, _USABLE * card, key=lambda length: self.peak(length, length, checkpointing))

    def verdict(self, card: float, batch: int, longest: int) -> str | None:
        """How the texts fit a card of `card` bytes, or None if the longest cannot."""
        if not self._config.model.gradient_checkpointing:
            if self.peak(batch, longest) <= _USABLE * card:
                return "fits"
            if self.peak(longest, longest) <= _USABLE * card:
                return "fits, with a batch split into passes"
        return "fits, with gradient checkpointing" if self.longest_text(card, longest) == longest else None
