"""A backbone with its head, and how the two are stored in a model folder."""

from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from finetune.config.train import TrainConfig
from finetune.data.batch import PackedBatch
from finetune.model.adapters import Lora
from finetune.model.backbone import load_backbone
from finetune.model.device import Compute
from finetune.model.head import Head
from finetune.model.packed import Stored
from finetune.model.source import BackboneSource, quiet_transformers
from finetune.model.used_rows import full_state

HEAD = "head.safetensors"


def new_head(config: TrainConfig, source: BackboneSource, trust_code: bool = True) -> Head:
    sizes = {"targets": len(config.data.targets), "features": len(config.data.features)}
    return Head(config.pooling, width=source.width, depth=source.depth, trust_code=trust_code, **sizes)


def stored_source(folder: Path, base: str | Path) -> BackboneSource:
    """A model folder's backbone: its own, or `base` if it holds only an adapter."""
    if (folder / "adapter").is_dir():
        return BackboneSource(base, tokenizer=folder / "tokenizer")
    return BackboneSource(folder / "backbone")


class Regressor(nn.Module):
    def __init__(
        self, config: TrainConfig, source: BackboneSource, compute: Compute, *, training: bool, trust_code: bool = True
    ) -> None:
        super().__init__()
        adapter = config.adapter
        self.head = new_head(config, source, trust_code).to(compute.device)
        dropout = config.model.dropout if training else 0.0
        frozen = adapter.kind != "none" or not training
        self.backbone = load_backbone(source, dropout, adapter.kind == "qlora", compute, frozen)
        self.lora = None
        if adapter.kind != "none":
            self.lora = Lora(self.backbone.model, source, adapter, config.model.freeze_layers)
        self.train(training)

    def forward(self, batch: PackedBatch, stored: Stored | None = None) -> tuple[Tensor, Tensor]:
        """Scaled outputs `[texts, targets]` and pooled vectors `[texts, pooled_width]`."""
        states = self.backbone(batch, self.head.layers, *([stored] if stored else []))
        return self.head(states, batch)

    def predict(self, batch: PackedBatch, stored: Stored | None = None) -> Tensor:
        """`[texts, targets]`, in the targets' own units."""
        return self.head.to_units(self(batch, stored)[0])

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
