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

Scaling = Literal["standard", "range"]

# Adam moves each weight by about its rate a step, so a feature with one weight would be drowned by the pooled
# vector's hundreds, and barely learned in a short run. A layer of this width, amplified, gives it a comparable voice.
FEATURE_WIDTH = 64
FEATURE_VOLUME = 8.0


class Head(nn.Module):
    """Its scaling is kept in float64 buffers, so move it between devices but never cast it."""

    target_shift: Tensor
    target_scale: Tensor
    target_start: Tensor
    squashed: Tensor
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
        family: Any = None,
    ) -> None:
        """`family` is the backbone's transformers config."""
        super().__init__()
        self.layers = resolve_layers(pooling.layers, depth, "pooling.layers")
        if pooling.mix == "learned" and len(self.layers) == 1:
            raise UserError("pooling.mix=learned does nothing with one layer. List several in pooling.layers.")
        self._top_only = self.layers == [depth]
        self.mix = nn.Parameter(torch.zeros(len(self.layers))) if pooling.mix == "learned" else None
        width *= len(self.layers) if self.mix is None else 1
        known = {"width": width, "targets": outputs, "backbone_config": family}
        self.pooling = build("pooling", pooling._target_, pooling.options, trust_code=trust_code, **known)
        self.unit: str | None = getattr(self.pooling, "unit", None)
        shape = _pooled_shape(self.pooling, self.unit, width, outputs)
        self.pooled_width = shape.numel()

        self.features = nn.Sequential(nn.Linear(features, FEATURE_WIDTH), nn.GELU()) if features else None
        self.output = nn.Linear(shape[-1] + (FEATURE_WIDTH if features else 0), outputs)
        # Near zero, so that training starts from the mean; not zero, so that the first step reaches the backbone.
        nn.init.normal_(self.output.weight, std=0.02 / self.output.in_features**0.5)
        nn.init.zeros_(self.output.bias)

        self.register_buffer("target_shift", torch.zeros(outputs, dtype=torch.float64))
        self.register_buffer("target_scale", torch.ones(outputs, dtype=torch.float64))
        self.register_buffer("target_start", torch.zeros(outputs))
        self.register_buffer("squashed", torch.tensor(False))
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
            inputs = torch.cat(
                [pooled, extra if pooled.ndim == 2 else extra[:, None].expand(*pooled.shape[:2], -1)], -1
            )
        bias = self.output.bias + self.target_start
        if pooled.ndim == 2:
            return functional.linear(inputs, self.output.weight, bias), pooled
        return (inputs * self.output.weight).sum(-1) + bias, pooled.flatten(1)

    def _combine(self, states: list[Tensor], keep: Tensor | None) -> Tensor:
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
        if self.features is not None and features is not None:
            mean, spread, _, _ = _statistics(features)
            gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
            values |= {"feature_mean": mean, "feature_gain": gain}
        for name, value in values.items():
            self.get_buffer(name).copy_(torch.from_numpy(value))
        self.squashed.fill_(scaling == "range")

    def scale_labels(self, labels: np.ndarray) -> np.ndarray:
        """Labels on the scale that the loss sees. NaN stays NaN."""
        shift, scale = self.target_shift.cpu().numpy(), self.target_scale.cpu().numpy()
        scaled = (labels - shift) / np.where(scale > 0, scale, np.inf)
        return np.where(scale > 0, scaled.clip(0, 1), scaled + 0.5) if self.squashed else scaled

    def to_units(self, outputs: Tensor) -> Tensor:
        """Outputs as float64 predictions in the targets' own units."""
        outputs = outputs.double()
        return self.target_shift.addcmul(torch.where(self.squashed, outputs.sigmoid(), outputs), self.target_scale)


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
