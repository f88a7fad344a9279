"""Everything after the backbone: layer mixing, pooling, features, the output layer and the targets' scaling."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.config.training import Pooling
from finetune.data.batch import Batcher, PackedBatch
from finetune.data.encode import Encoded
from finetune.data.offsets import UNITS
from finetune.errors import UserError, suggest
from finetune.model.backbones.source import resolve_layers
from finetune.model.plugins import build
from finetune.model.pooling import StockPooling
from finetune.model.scaling import TargetScaling

Scaling = Literal["standard", "range", "none"]

# Adam moves each weight by about its rate a step, so a feature with one weight would be drowned by the pooled
# vector's hundreds, and barely learned in a short run. A layer of this width, amplified, gives it a comparable voice.
FEATURE_WIDTH = 64
FEATURE_VOLUME = 8.0
# In standard deviations. An output layer with no bias makes the mean out of the states, and their noise grows with it.
FARTHEST_WITHOUT_BIAS = 10


class Head(TargetScaling):
    """Its scaling is kept in float64 buffers, so move it between devices but never cast it."""

    feature_mean: Tensor
    feature_gain: Tensor

    def __init__(
        self,
        pooling: Pooling,
        *,
        width: int,
        depth: int,
        outputs: int,
        features: int,
        trust_code: bool = True,
        chooses: bool = False,
        family: Any = None,
    ) -> None:
        """`family` is the backbone's transformers config. With `chooses`, the outputs are the logits of classes."""
        super().__init__(outputs, chooses)
        self.layers = resolve_layers(pooling.layers, depth, "pooling.layers")
        if pooling.mix == "learned" and len(self.layers) == 1:
            raise UserError("pooling.mix=learned does nothing with one layer. List several in pooling.layers.")
        self._top_only = self.layers == [depth]
        self.mix = nn.Parameter(torch.zeros(len(self.layers))) if pooling.mix == "learned" else None
        width *= len(self.layers) if self.mix is None else 1
        known = {"width": width, "targets": outputs, "backbone_config": family}
        self.pooling = build("pooling", pooling._target_, pooling.options, trust_code=trust_code, **known)
        stock = self.pooling.stock if isinstance(self.pooling, StockPooling) else None
        extras = {"pooling.layers": not self._top_only, "pooling.part": pooling.part, "data.features": features}
        if stock and (extra := next((key for key, used in extras.items() if used), None)):
            raise UserError(f"A stock head has no place for {extra}. Remove it, or choose another pooling.")
        self.unit: str | None = getattr(self.pooling, "unit", None)
        shape = _pooled_shape(self.pooling, self.unit, width, outputs)
        self.pooled_width = shape.numel()

        self.features = nn.Sequential(nn.Linear(features, FEATURE_WIDTH), nn.GELU()) if features else None
        bias = stock is None or stock.output_bias
        self.output = nn.Linear(shape[-1] + (FEATURE_WIDTH if features else 0), outputs, bias)
        # Near zero, so that training starts from the mean; not zero, so that the first step reaches the backbone.
        nn.init.normal_(self.output.weight, std=0.02 / self.output.in_features**0.5)
        if bias:
            nn.init.zeros_(self.output.bias)

        self.register_buffer("feature_mean", torch.zeros(features, dtype=torch.float64))
        self.register_buffer("feature_gain", torch.ones(features, dtype=torch.float64))

    def forward(self, states: list[Tensor], batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """`states`: [tokens, width] for each of `layers`. Gives outputs [texts, targets] and the pooled vectors."""
        device = states[0].device.type
        if torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                return self.forward(states, batch)
        pooled = inputs = self.pooling(self._combine(states, batch.keep), batch)
        if self.features is not None:
            assert batch.features is not None, "The Batcher was not given the features."
            standard = ((batch.features - self.feature_mean) * self.feature_gain).nan_to_num().float()
            extra = self.features(standard) * FEATURE_VOLUME
            if pooled.ndim == 3:  # A vector for each target, and each gets the features.
                extra = extra[:, None].expand(*pooled.shape[:2], -1)
            inputs = torch.cat([pooled, extra], -1)
        bias = self.target_start if self.output.bias is None else self.output.bias + self.target_start
        if pooled.ndim == 2:
            return functional.linear(inputs, self.output.weight, bias), pooled
        return (inputs * self.output.weight).sum(-1) + bias, pooled.flatten(1)

    def _combine(self, states: list[Tensor], keep: Tensor | None) -> Tensor:
        """The tokens at `keep`, in float32: [tokens, width], or [tokens, layers * width] if layers are not mixed."""
        hidden = states[0] if self._top_only else torch.stack(states, dim=1)
        hidden = (hidden if keep is None else hidden.index_select(0, keep)).float()
        if self._top_only:
            return hidden
        # Below its top, a decoder's or ModernBERT's states are not normalised, and run into the thousands.
        hidden = functional.layer_norm(hidden, hidden.shape[-1:])
        return hidden.flatten(1) if self.mix is None else (hidden * self.mix.softmax(0)[:, None]).sum(1)

    def fit_scaling(self, labels: np.ndarray, features: np.ndarray | None, scaling: Scaling) -> None:
        """Learn the scaling from training rows: `labels` [rows, targets] and `features` [rows, n], NaN where empty.

        A constant target is predicted as that constant, and a constant feature is ignored.
        """
        mean, spread, low, high = _statistics(labels)
        values = {"target_shift": mean, "target_scale": spread, "target_start": np.zeros_like(mean)}
        if scaling == "range":
            share = np.divide(mean - low, high - low, out=np.full_like(mean, 0.5), where=high > low)
            values = {"target_shift": low, "target_scale": high - low, "target_start": np.log(share / (1 - share))}
        if scaling == "none":  # Classes start at their shares of the rows, with half a row more of each.
            start = np.log(mean + 0.5 / len(labels)) * self.chooses
            values = {"target_shift": np.zeros_like(mean), "target_scale": np.ones_like(mean), "target_start": start}
        if self.output.bias is None:
            values["target_start"] = np.zeros_like(mean)
            if scaling == "standard":
                _require_near_zero(mean, spread)
                values["target_shift"] = np.zeros_like(mean)
        if self.features is not None and features is not None:
            mean, spread, _, _ = _statistics(features)
            gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
            values |= {"feature_mean": mean, "feature_gain": gain}
        for name, value in values.items():
            self.get_buffer(name).copy_(torch.from_numpy(value))
        self.squashed.fill_(scaling == "range" or (scaling == "none" and not self.chooses))


def _require_near_zero(mean: np.ndarray, spread: np.ndarray) -> None:
    if (far := abs(mean) > FARTHEST_WITHOUT_BIAS * spread).any():
        raise UserError(
            f"A decoder's stock head has no bias, so it cannot learn a target whose mean, {mean[far][0]:,.4g}, is so "
            f"far from 0 beside its standard deviation, {spread[far][0]:,.4g}. Subtract a round number from that "
            "target, or use pooling=last."
        )


def _statistics(table: np.ndarray) -> np.ndarray:
    """[4, columns]: each column's mean, standard deviation, lowest and highest value. Zeros for an empty column."""
    found = np.zeros((4, table.shape[1]))
    for index, column in enumerate(np.asarray(table, dtype=np.float64).T):
        if len(known := column[~np.isnan(column)]):
            low, high = known.min(), known.max()
            # Rounding gives a constant such as 0.1 a deviation just above zero.
            found[:, index] = (known.mean(), known.std(), low, high) if high > low else (low, 0, low, high)
    return found


def _pooled_shape(pooling: nn.Module, unit: str | None, width: int, targets: int) -> torch.Size:
    """The shape of one text's pooled vector, found by pooling two made-up texts, so that no class has to state it."""
    name = type(pooling).__name__
    if unit is not None and unit not in UNITS:
        raise UserError(f'{name}.unit is "{unit}". {suggest(str(unit), UNITS)}')
    zeros = np.zeros(5, dtype=np.int32)
    arrays = dict.fromkeys(["type", "part", *UNITS], zeros)
    sample = Encoded(zeros, np.array([0, 2, 5]), arrays, ("text",), np.zeros((2, 1)), opening=0, closing=0)
    with torch.no_grad():
        pooled = pooling.eval()(torch.ones(5, width), Batcher(sample, unit=unit).batch(np.arange(2), "cpu"))
    pooling.train()
    if not isinstance(pooled, Tensor) or pooled.shape[:-1] not in ((2,), (2, targets)):
        found = list(pooled.shape) if isinstance(pooled, Tensor) else type(pooled).__name__
        raise UserError(
            f"{name} gave {found} for 2 texts of 5 tokens in all. "
            "A pooling must return a tensor of [texts, size] or [texts, targets, size]."
        )
    return pooled.shape[1:]
