"""A backbone with its head: the batches that it reads, and how it is stored in a model folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from finetune.config.training import TrainConfig
from finetune.data.batch import Batcher, PackedBatch, PairBatcher
from finetune.model.adapters import Lora
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.packed import Stored
from finetune.model.backbones.source import BackboneSource, quiet_transformers
from finetune.model.head import Head
from finetune.runtime.device import Compute
from finetune.tables.categories import feature_values
from finetune.tables.pairs import model_inputs
from finetune.tasks import Task

HEAD = "head.safetensors"


def new_head(config: TrainConfig, source: BackboneSource, outputs: int, trust_code: bool = True) -> Head:
    return Head(
        config.pooling,
        width=source.width,
        depth=source.depth,
        outputs=outputs,
        features=config.data.feature_count,
        trust_code=trust_code,
        chooses=config.task == "classes",
        family=source.config,
    )


def stored_source(folder: Path, base: str | Path) -> BackboneSource:
    """A model folder's backbone: its own, or `base` if it holds only an adapter."""
    if (folder / "adapter").is_dir():
        return BackboneSource(base, tokenizer=folder / "tokenizer")
    return BackboneSource(folder / "backbone")


class Regressor(nn.Module):
    _swapped: Tensor

    def __init__(
        self,
        config: TrainConfig,
        source: BackboneSource,
        compute: Compute,
        task: Task,
        *,
        training: bool,
        trust_code: bool = True,
    ) -> None:
        super().__init__()
        adapter = config.adapter
        self.head = new_head(config, source, len(task.outputs), trust_code).to(compute.device)
        self._compares = task.compares
        swapped = torch.tensor(task.order_when_swapped(config.data.swap_targets), device=compute.device)
        self.register_buffer("_swapped", swapped, persistent=False)
        dropout, in_attention = (config.model.dropout, config.model.attention_dropout) if training else (0.0, None)
        frozen = adapter.kind != "none" or not training
        self.backbone = load_backbone(source, dropout, adapter.kind, compute, frozen, in_attention)
        self.lora = None
        if adapter.kind != "none":
            self.lora = Lora(self.backbone.model, source, adapter, config.model.freeze_layers)
        self.train(training)

    def forward(self, batch: PackedBatch, stored: Stored | None = None) -> tuple[Tensor, Tensor]:
        """Scaled outputs `[rows, outputs]` and pooled vectors `[rows, pooled_width]`. A pair's two are merged."""
        states = self.backbone(batch, self.head.layers, *([stored] if stored else []))
        outputs, pooled = self.head(states, batch)
        if len(outputs) == len(batch.rows):
            return outputs, pooled
        first, second = outputs.unflatten(0, (-1, 2)).unbind(1)
        merged = first - second if self._compares else (first + second.index_select(1, self._swapped)) / 2
        return merged, pooled.unflatten(0, (-1, 2)).mean(1)

    def predict(self, batch: PackedBatch, stored: Stored | None = None) -> Tensor:
        """`[rows, outputs]`, in the targets' own units. For a comparison's lone texts, their scores."""
        outputs = self(batch, stored)[0]
        lone_texts = self._compares and batch.texts.count == len(outputs)
        return outputs.double() if lone_texts else self.head.to_units(outputs)

    def save(self, folder: Path) -> None:
        model, tokenizer = self.backbone.model, self.backbone.source.tokenizer
        with quiet_transformers():
            if self.lora:
                self.lora.save(folder / "adapter")
            else:
                model.save_pretrained(folder / "backbone", state_dict=full_state(model))
            tokenizer.save_pretrained(folder / ("tokenizer" if self.lora else "backbone"))
        save_file(full_state(self.head), folder / HEAD)

    def load(self, folder: Path, with_head: bool = True) -> None:
        """Read what `stored_source` leaves out: the head and any adapter."""
        if with_head:
            self.head.load_state_dict(load_file(folder / HEAD))
        if self.lora:
            self.lora.load(folder / "adapter")


def make_batcher(
    rows: pd.DataFrame, config: TrainConfig, source: BackboneSource, unit: str | None, length: int
) -> Batcher:
    """`unit` is the per-token array that the head pools by."""
    inputs, data = model_inputs(rows, config.data, config.task)
    encoded = source.encode(inputs, data, length, [unit] if unit else [])
    features = feature_values(inputs, data) if data.features else None
    kind = Batcher if len(inputs) == len(rows) else PairBatcher
    return kind(encoded, features=features, window=source.position_limit, part=config.pooling.part, unit=unit)


class UsedRows(nn.Module):
    """Stands in for a word embedding. With no weight decay the other rows would never move, so this is exact."""

    slots: Tensor
    used: Tensor

    def __init__(self, table: nn.Embedding, ids: np.ndarray) -> None:
        super().__init__()
        self.table = table.requires_grad_(False)
        present = np.bincount(ids, minlength=table.num_embeddings) > 0
        if table.padding_idx is not None:
            present[table.padding_idx] = False  # A dense table gives this row no gradient.
        device = table.weight.device
        self.register_buffer("used", torch.as_tensor(np.flatnonzero(present), device=device), persistent=False)
        slots = np.where(present, present.cumsum() - 1, -1)
        self.register_buffer("slots", torch.as_tensor(slots, device=device), persistent=False)
        self.rows = nn.Parameter(table.weight[self.used])

    def forward(self, ids: Tensor) -> Tensor:
        """`ids` of any shape, to `[..., width]`. `slots` has each id's place in `rows`, or -1 if it is frozen."""
        slot = self.slots[ids]
        trained = functional.embedding(slot.clamp(min=0), self.rows)
        if (scale := getattr(self.table, "embed_scale", None)) is not None:
            trained = trained * scale  # Gemma's table scales what it looks up.
        return torch.where((slot >= 0)[..., None], trained, self.table(ids))

    def full_table(self) -> Tensor:
        """A copy on the CPU, with the trained rows in place."""
        return self.table.weight.to("cpu", copy=True).index_copy_(0, self.used.cpu(), self.rows.detach().cpu())


def full_state(model: Any) -> dict[str, Tensor]:
    """A model's weights on the CPU under their stock names, whether or not it holds a `UsedRows`."""
    state = model.state_dict()
    for name, module in model.named_modules(remove_duplicate=False):  # T5 has its table under two names.
        if isinstance(module, UsedRows):
            del state[f"{name}.rows"], state[f"{name}.table.weight"]
            state[f"{name}.weight"] = module.full_table()
    return {name: each.to("cpu", copy=True) for name, each in state.items()}
