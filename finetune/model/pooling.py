"""Poolings: from token states to one vector a text.

Each is a module whose `forward(hidden: [tokens, width], batch)` gives `[texts, size]`, or `[texts, targets, size]` for
a vector per target. A constructor that names `width`, `targets` or `backbone_config` is given them; its other
arguments are settings.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from finetune.data.batch import PackedBatch, Segments
from finetune.data.offsets import UNITS
from finetune.errors import UserError, suggest
from finetune.model.stock import stock_head

# Narrow on purpose: a scorer as wide as a small backbone costs a good share of one of its layers.
HIDDEN = 64
# A stock head's square layer starts as the identity, and learns at this share of the head's rate: about the backbone's.
DENSE_PACE = 0.05


class MeanPooling(nn.Module):
    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return batch.texts.mean(hidden)


class MaxPooling(nn.Module):
    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return batch.texts.max(hidden)


class ClsPooling(nn.Module):
    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return batch.texts.first(hidden)


class LastPooling(nn.Module):
    """For decoders, where only the last token has seen the whole text."""

    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return batch.texts.last(hidden)


class AttentionPooling(nn.Module):
    def __init__(self, width: int, hidden: int = HIDDEN) -> None:
        super().__init__()
        self.scorer = _scorer(width, hidden, 1)

    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return batch.texts.attend(hidden, self.scorer(hidden))


class PerTargetPooling(nn.Module):
    """Each target attends to the tokens in its own way."""

    def __init__(self, width: int, targets: int, hidden: int = HIDDEN) -> None:
        super().__init__()
        self.scorer = _scorer(width, hidden, targets)

    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return batch.texts.attend(hidden[:, None, :], self.scorer(hidden)[:, :, None])


class StockPooling(nn.Module):
    """The family's own head up to its output layer, so that stock transformers can load the trained model."""

    def __init__(self, width: int, backbone_config: Any) -> None:
        from transformers.activations import ACT2FN

        super().__init__()
        self.stock = stock = stock_head(backbone_config)
        self.change = nn.Linear(width, width, stock.dense_bias) if stock.dense else None
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        self.activation = ACT2FN[stock.activation]
        self.norm = (
            nn.LayerNorm(width, backbone_config.norm_eps, bias=backbone_config.norm_bias) if stock.norm else None
        )

    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        pooled = getattr(batch.texts, self.stock.pools)(hidden)
        if self.change is not None:
            pooled = self.activation(pooled + DENSE_PACE * self.change(pooled))
        return pooled if self.norm is None else self.norm(pooled)

    def stock_state(self) -> dict[str, Tensor]:
        """Its weights as the stock class names and applies them."""
        state = {}
        if self.change is not None:
            state = {f"{self.stock.dense}.{name}": DENSE_PACE * each for name, each in self.change.state_dict().items()}
            state[f"{self.stock.dense}.weight"].diagonal().add_(1)
        if self.norm is not None:
            state |= {f"{self.stock.norm}.{name}": each for name, each in self.norm.state_dict().items()}
        return state


class TwoStagePooling(nn.Module):
    """Pools tokens into words, sentences or paragraphs, and then those into the text."""

    def __init__(
        self,
        width: int,
        unit: str = "sentence",
        inner: str = "attention",
        outer: str = "mean",
        hidden: int = HIDDEN,
    ) -> None:
        super().__init__()
        self.unit = _choice("unit", unit, list(UNITS))
        _choice("inner", inner, ["mean", "attention"])
        _choice("outer", outer, ["mean", "attention", "lstm"])
        if inner == outer == "mean" and hidden != HIDDEN:
            raise UserError("pooling.hidden does nothing when pooling.inner and pooling.outer are mean. Remove it.")
        self.inner = _scorer(width, hidden, 1) if inner == "attention" else None
        self.outer = _scorer(width, hidden, 1) if outer == "attention" else None
        self.lstm = nn.LSTM(width, _size(hidden)) if outer == "lstm" else None

    def forward(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        assert batch.units is not None and batch.unit_texts is not None, "The Batcher was not given the head's unit."
        units = _reduce(hidden, batch.units, self.inner)
        if self.lstm is not None:
            # The units stay beside the LSTM's states, so that a small LSTM is no bottleneck.
            units = torch.cat([units, _read_in_order(self.lstm, units, batch.unit_texts)], dim=1)
        return _reduce(units, batch.unit_texts, self.outer)


def _scorer(width: int, hidden: int, heads: int) -> nn.Module:
    # A bias on the scores would cancel in the softmax.
    return nn.Sequential(nn.Linear(width, _size(hidden)), nn.Tanh(), nn.Linear(hidden, heads, bias=False))


def _reduce(values: Tensor, segments: Segments, scorer: nn.Module | None) -> Tensor:
    return segments.mean(values) if scorer is None else segments.attend(values, scorer(values))


def _read_in_order(lstm: nn.LSTM, values: Tensor, segments: Segments) -> Tensor:
    """The LSTM's state at each item: `[items, width]` to `[items, hidden]`.

    Short segments are padded at the end, which no earlier state can see.
    """
    steps = torch.arange(segments.longest, device=values.device)[:, None]
    grid = segments.starts + steps.minimum(segments.sizes - 1)
    states, _ = lstm(values.index_select(0, grid.flatten()).unflatten(0, grid.shape))
    step = torch.arange(len(values), device=values.device) - segments.spread(segments.starts)
    return states.flatten(0, 1).index_select(0, segments.ids.add(step, alpha=segments.count))


def _size(hidden: int) -> int:
    if type(hidden) is not int or hidden < 1:
        raise UserError(f"pooling.hidden is {hidden!r}. Give a whole number of 1 or more.")
    return hidden


def _choice(key: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise UserError(f'pooling.{key} is "{value}". {suggest(str(value), choices)}')
    return value
