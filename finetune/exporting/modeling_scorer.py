"""A pretrained backbone with a pooling head. Its `logits` are scores in the targets' own units, or classes' logits.

Exported models carry a copy of this file, and need only torch and transformers.
"""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import SequenceClassifierOutput

from finetune.model.scaling import TargetScaling


class ScorerConfig(transformers.PretrainedConfig):
    # A type of its own, or a stock class would load the backbone under a random head.
    model_type = "text-scorer"

    def __init__(self, backbone: dict[str, Any] | None = None, head: dict[str, Any] | None = None, **rest: Any) -> None:
        self.backbone, self.head = backbone, head
        super().__init__(**rest)


class PaddedTexts:
    """Reduces `[texts * length, ...]` to `[texts, ...]`, over the tokens that `mask: [texts, length]` keeps."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def _grid(self, values: Tensor, filler: float, mask: Tensor | None = None) -> Tensor:
        mask = self.mask if mask is None else mask
        grid = values.reshape(mask.shape[0], mask.shape[1], *values.shape[1:])
        return grid.masked_fill(~mask[(..., *[None] * (values.ndim - 1))], filler)

    def sum(self, values: Tensor) -> Tensor:
        return self._grid(values, 0).sum(1)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.mask.sum(1)[(..., *[None] * (values.ndim - 1))]

    def max(self, values: Tensor) -> Tensor:
        return self._grid(values, -torch.inf).amax(1)

    def first(self, values: Tensor) -> Tensor:
        return self._grid(values, 0, self.mask & (self.mask.long().cumsum(1) == 1)).sum(1)

    def last(self, values: Tensor) -> Tensor:
        counts = self.mask.long().cumsum(1)
        return self._grid(values, 0, self.mask & (counts == counts[:, -1:])).sum(1)

    def attend(self, values: Tensor, scores: Tensor) -> Tensor:
        return (self._grid(values, 0) * self._grid(scores, -torch.inf).softmax(1)).sum(1)

    def spread(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self.mask.shape[1], *values.shape[1:]).flatten(0, 1)


class Pooling(nn.Module):
    def __init__(self, kind: str, scorer: list[int] | None) -> None:
        super().__init__()
        self.kind = kind
        if scorer:
            width, hidden, heads = scorer
            self.scorer = nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, heads, bias=False))

    def forward(self, hidden: Tensor, batch: Any) -> Tensor:
        if self.kind == "attention":
            return batch.texts.attend(hidden, self.scorer(hidden))
        if self.kind == "per_target":
            return batch.texts.attend(hidden[:, None, :], self.scorer(hidden)[:, :, None])
        return getattr(batch.texts, self.kind)(hidden)


class ScorerHead(TargetScaling):
    feature_mean: Tensor
    feature_gain: Tensor

    def __init__(self, settings: Any, outputs: int) -> None:
        super().__init__(outputs, settings.chooses)
        self.settings, count = settings, len(settings.features)
        self.mix = nn.Parameter(torch.zeros(len(settings.layers))) if settings.mix else None
        self.pooling: nn.Module = Pooling(settings.pooling, settings.scorer)
        self.features = nn.Sequential(nn.Linear(count, settings.feature_width), nn.GELU()) if count else None
        self.output = nn.Linear(settings.output_width, outputs)
        self.register_buffer("feature_mean", torch.zeros(count))
        self.register_buffer("feature_gain", torch.ones(count))

    def forward(self, states: list[Tensor], mask: Tensor, features: Tensor | None) -> Tensor:
        """`states`: [texts, length, width] for each pooled layer."""
        hidden = states[0].flatten(0, 1).float()
        if self.settings.normalize:
            hidden = torch.stack(states, 2).flatten(0, 1).float()
            hidden = functional.layer_norm(hidden, [self.settings.width])
            hidden = hidden.flatten(1) if self.mix is None else (hidden * self.mix.softmax(0)[:, None]).sum(1)
        pooled = self.pooling(hidden, SimpleNamespace(texts=PaddedTexts(mask)))
        pooled = pooled[:, None] if pooled.ndim == 2 else pooled
        if self.features is not None:
            if features is None:
                raise ValueError(f"This model also needs features=, a tensor of [texts, {self.settings.features}].")
            standard = (features - self.feature_mean) * self.feature_gain
            extra = self.features(standard.masked_fill(standard.isnan(), 0).float()) * self.settings.feature_volume
            pooled = torch.cat([pooled, extra[:, None].expand(-1, pooled.shape[1], -1)], -1)
        outputs = (pooled * self.output.weight).sum(-1) + self.output.bias + self.target_start
        return outputs if self.chooses else self.to_units(outputs)  # `pipeline` applies the softmax itself.


class ScorerForSequenceClassification(transformers.PreTrainedModel):
    config_class = ScorerConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        inner = transformers.AutoConfig.for_model(**config.backbone)
        self.backbone = getattr(transformers, inner.architectures[0])(inner)
        self.head = ScorerHead(SimpleNamespace(**config.head), config.num_labels).float()
        self.post_init()

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        features: Tensor | None = None,
        **unused: Any,
    ) -> Any:
        settings = self.head.settings
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if settings.stand_in is not None:  # This tokenizer gives no tokens for an empty text.
            input_ids, mask = functional.pad(input_ids, (0, 1)).long(), functional.pad(mask, (0, 1)).long()
            empty = (mask.sum(1, keepdim=True) == 0) & (torch.ones_like(mask).cumsum(1) == 1)
            input_ids, mask = input_ids.masked_fill(empty, settings.stand_in), mask.masked_fill(empty, 1)
        types = {"token_type_ids": token_type_ids} if settings.types else {}
        output = self.backbone(input_ids, attention_mask=mask, output_hidden_states=settings.normalize, **types)
        states = [output.last_hidden_state if k == -1 else output.hidden_states[k] for k in settings.layers]
        return SequenceClassifierOutput(logits=self.head(states, self._pooled_tokens(input_ids, mask > 0), features))

    def scores(self, **inputs: Tensor) -> Tensor:
        """The `logits` or, for classes, their probabilities."""
        logits = self(**inputs).logits
        return self.head.to_units(logits) if self.head.chooses else logits

    def _pooled_tokens(self, ids: Tensor, mask: Tensor) -> Tensor:
        """All tokens, or one part's: those after so many separators. The first token stands in for an empty part."""
        if (part := self.head.settings.part) is None:
            return mask
        separates = (ids[..., None] == ids.new_tensor(part["separators"])).long().sum(-1) * mask.long()
        inside = mask & (separates == 0) & (separates.cumsum(1) == part["after"])
        return inside | (mask & (mask.long().cumsum(1) == 1) & (inside.long().sum(1, keepdim=True) == 0))
