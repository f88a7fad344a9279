"""Any other transformers model: padded on the way in, flat on the way out."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.data.batch import PackedBatch
from finetune.errors import UserError
from finetune.model.packed import Backbone
from finetune.model.source import BackboneSource


class PaddedBackbone(Backbone):
    def __init__(self, model: Any, source: BackboneSource) -> None:
        super().__init__(model, source)
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._has_types = takes_types and getattr(source.config, "type_vocab_size", 0) > 1

    def enable_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{self.source.name} has no gradient checkpointing. Lower train.max_length instead.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, batch: PackedBatch, layers: Sequence[int]) -> list[Tensor]:
        count, longest = len(batch.lengths), max(batch.lengths)
        sequence = torch.repeat_interleave(batch.bounds.diff().long(), output_size=len(batch.ids))
        slot = sequence * longest + batch.positions

        def pad(values: Tensor, filler: int) -> Tensor:
            return values.new_full((count * longest,), filler).index_copy(0, slot, values).view(count, longest)

        output = self.model(
            input_ids=pad(batch.ids, getattr(self.source.config, "pad_token_id", None) or 0),
            attention_mask=pad(torch.ones_like(batch.ids), 0),
            output_hidden_states=set(layers) != {self.source.depth},
            **({"token_type_ids": pad(batch.types, 0)} if self._has_types else {}),
        )
        states = (output.last_hidden_state if k == self.source.depth else output.hidden_states[k] for k in layers)
        return [each[:, :longest].flatten(0, 1).index_select(0, slot) for each in states]
