"""Any other transformers model: padded on the way in, flat on the way out."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.data.batch import PackedBatch
from finetune.errors import UserError
from finetune.model.device import Compute
from finetune.model.packed import Backbone
from finetune.model.source import BackboneSource


class PaddedBackbone(Backbone):
    def __init__(self, model: Any, source: BackboneSource) -> None:
        super().__init__(model, source)
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._has_types = takes_types and getattr(source.config, "type_vocab_size", 0) > 1
        self._pad_id = getattr(source.config, "pad_token_id", None) or 0
        self._one_at_a_time = False

    def check_padding(self, compute: Compute) -> None:
        """Run each text alone if padding would reach it, as it does through ConvBERT's convolutions."""
        length, top = 8, [self.source.depth]
        mask = (torch.arange(2 * length, device=compute.device) < length).long()[None]
        ids = torch.where(mask > 0, mask.cumsum(1) + 5, self._pad_id)
        with torch.no_grad(), compute.autocast():
            (padded,) = self._states(ids, mask, torch.zeros_like(ids), top)
            (alone,) = self._states(ids[:, :length], mask[:, :length], torch.zeros_like(ids[:, :length]), top)
        tolerance = 1e-4 if compute.dtype == torch.float32 else 0.03
        self._one_at_a_time = bool((padded[length - 1] - alone[-1]).norm() > tolerance * alone[-1].norm())

    def enable_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{self.source.name} has no gradient checkpointing. Lower train.max_length instead.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, batch: PackedBatch, layers: Sequence[int]) -> list[Tensor]:
        if self._one_at_a_time:
            texts = zip(batch.ids[None].split(batch.lengths, 1), batch.types[None].split(batch.lengths, 1), strict=True)
            found = [self._states(ids, torch.ones_like(ids), types, layers) for ids, types in texts]
            return [torch.cat(each) for each in zip(*found, strict=True)]
        count, longest = len(batch.lengths), max(batch.lengths)
        sequence = torch.repeat_interleave(batch.bounds.diff().long(), output_size=len(batch.ids))
        slot = sequence * longest + batch.positions

        def pad(values: Tensor, filler: int) -> Tensor:
            return values.new_full((count * longest,), filler).index_copy(0, slot, values).view(count, longest)

        ids, mask = pad(batch.ids, self._pad_id), pad(torch.ones_like(batch.ids), 0)
        return [each.index_select(0, slot) for each in self._states(ids, mask, pad(batch.types, 0), layers)]

    def _states(self, ids: Tensor, mask: Tensor, types: Tensor, layers: Sequence[int]) -> list[Tensor]:
        """`[texts, length]` each, to `[texts * length, width]` for each of `layers`."""
        output = self.model(
            input_ids=ids,
            attention_mask=mask,
            output_hidden_states=set(layers) != {self.source.depth},
            **({"token_type_ids": types} if self._has_types else {}),
        )
        states = (output.last_hidden_state if k == self.source.depth else output.hidden_states[k] for k in layers)
        return [each[:, : ids.shape[1]].flatten(0, 1) for each in states]
