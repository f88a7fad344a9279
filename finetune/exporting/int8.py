"""Calibrated 8-bit linear layers, and the choice of those that have to stay in float32.

Every scale is fixed at export, so a text's score does not depend on the others in its batch.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.exporting.original import Inputs, padded_passes

# A CPU without VNNI adds pairs of products in 16 bits, which overflow beyond 2 x 255 x 64.
_LARGEST_WEIGHT = 63
# How much of the spread between an input's channels moves into the weights. A few channels run far above the rest.
_SMOOTHING = 0.5


class _Product(torch.autograd.Function):
    """A product of quantised values, written in the standard form that ONNX runtimes turn into an integer one."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, step: Tensor, zero: Tensor, weight: Tensor, weight_steps: Tensor) -> Tensor:
        rounded = ((inputs / step).round() + zero).clamp(0, 255) - zero
        return (rounded * step) @ (weight * weight_steps)

    @staticmethod
    def symbolic(graph: Any, inputs: Any, step: Any, zero: Any, weight: Any, weight_steps: Any) -> Any:
        rounded = graph.op("DequantizeLinear", graph.op("QuantizeLinear", inputs, step, zero), step, zero)
        zeros = graph.op("Constant", value_t=torch.zeros(weight.type().sizes()[1], dtype=torch.int8))
        return graph.op("MatMul", rounded, graph.op("DequantizeLinear", weight, weight_steps, zeros, axis_i=1))


class _Range:
    """Each channel's lowest, highest and mean value."""

    def __init__(self, width: int) -> None:
        self.low, self.high, self.total, self.count = torch.zeros(width), torch.zeros(width), torch.zeros(width), 0

    def add(self, values: Tensor) -> None:
        self.low, self.high = self.low.minimum(values.amin(0)), self.high.maximum(values.amax(0))
        self.total, self.count = self.total + values.sum(0), self.count + len(values)


class _Int8Linear(nn.Module):
    def __init__(self, plain: nn.Linear, seen: _Range, holds_tokens: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.plain, self._holds_tokens = plain, holds_tokens
        # The inputs alone decide it, so that layers which read the same ones share their quantisation.
        sizes = seen.high.maximum(-seen.low)
        self.evener = sizes.clamp(min=float(sizes.median()) / 4 + 1e-8) ** -_SMOOTHING
        low, high = (seen.low * self.evener).min(), (seen.high * self.evener).max()
        self.step = ((high - low) / 255).clamp(min=1e-12)
        self.zero = (-low / self.step).round().to(torch.uint8)
        weight = (plain.weight / self.evener).T
        self.weight_steps = (weight.abs().amax(0) / _LARGEST_WEIGHT).clamp(min=1e-12)
        self.weight = (weight / self.weight_steps).round().to(torch.int8).contiguous()
        # What rounding the weights does to the mean input is the same for every token, so the bias can undo it.
        self.bias = (seen.total / seen.count * self.evener) @ (weight - self.weight * self.weight_steps)
        self.bias += 0 if plain.bias is None else plain.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if not self._holds_tokens(inputs):  # DeBERTa also projects its position table, which a runtime does once.
            return self.plain(inputs)
        return _Product.apply(inputs * self.evener, self.step, self.zero, self.weight, self.weight_steps) + self.bias


class _Int8Words(nn.Module):
    """The word table is a third or more of a small model's file."""

    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.steps = (table.weight.abs().amax(1, keepdim=True) / 127).clamp(min=1e-12)
        self.weight = (table.weight / self.steps).round().to(torch.int8)

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weight).float() * functional.embedding(ids, self.steps)


class Quantiser:
    """Calibrates `model`'s backbone on `inputs`. `spread` [outputs] is what a change in the scores is measured by."""

    def __init__(self, model: Any, inputs: Inputs, spread: np.ndarray) -> None:
        self._model, self._mask = model, torch.ones(0, 0)
        model.backbone.register_forward_pre_hook(self._note_mask, with_kwargs=True)
        batches = [{name: torch.from_numpy(each) for name, each in batch.items()} for _, batch in padded_passes(inputs)]
        self._plain: dict[str, Any] = {
            name: each for name, each in model.backbone.named_modules() if type(each) is nn.Linear
        }
        self._layers: dict[str, nn.Module] = {
            name: _Int8Linear(self._plain[name], seen, self._holds_tokens)
            for name, seen in self._ranges(batches).items()
            if seen.count
        }
        words = model.backbone.get_input_embeddings()
        self._plain = {name: self._plain[name] for name in self._layers}
        self._work = {name: each.weight.numel() for name, each in self._plain.items()}
        if type(words) is nn.Embedding:
            name = next(name for name, each in model.backbone.named_modules() if each is words)
            self._plain[name], self._layers[name] = words, _Int8Words(words)
        self._harm = self._harms(batches, torch.from_numpy(spread).float())

    def _note_mask(self, module: nn.Module, arguments: Any, named: dict[str, Any]) -> None:
        self._mask = named["attention_mask"] > 0

    def _holds_tokens(self, values: Tensor) -> bool:
        return values.ndim == 3 and [int(each) for each in values.shape[:2]] == [int(each) for each in self._mask.shape]

    @contextmanager
    def _watching(self, watch: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
        """Call `watch(name, inputs, outputs)` whenever a layer is applied to the texts' tokens."""

        def hook(name: str) -> Callable[..., None]:
            return lambda _, inputs, outputs: watch(name, inputs[0], outputs) if self._holds_tokens(outputs) else None

        with ExitStack() as hooks:
            for name, layer in self._plain.items():
                hooks.enter_context(layer.register_forward_hook(hook(name)))
            yield

    def _ranges(self, batches: list[dict[str, Tensor]]) -> dict[str, _Range]:
        ranges = {name: _Range(each.in_features) for name, each in self._plain.items()}
        with torch.no_grad(), self._watching(lambda name, inputs, _: ranges[name].add(inputs[self._mask])):
            for batch in batches:
                self._model(**batch)
        return ranges

    def _harms(self, batches: list[dict[str, Tensor]], spread: Tensor) -> dict[str, float]:
        """The mean square by which quantising each layer alone moves a score, to first order.

        That is the layer's error times the score's gradient there, so one backward pass judges every layer.
        """
        harms, rows = dict.fromkeys(self._layers, 0.0), sum(len(batch["input_ids"]) for batch in batches)

        def watch(name: str, inputs: Tensor, outputs: Tensor) -> None:
            with torch.no_grad():
                error = self._layers[name](inputs) - outputs

            def judge(gradient: Tensor) -> None:
                harms[name] += float((gradient * error).sum((1, 2)).square().sum()) / rows

            outputs.requires_grad_().register_hook(judge)

        random = torch.Generator().manual_seed(0)
        with torch.enable_grad(), self._watching(watch):
            for batch in batches:
                scores = self._model.scores(**batch) / spread
                # Random signs keep one output's change from cancelling another's.
                signs = torch.randint(2, scores.shape, generator=random) * 2 - 1
                ((scores * signs).sum() / len(spread) ** 0.5).backward()
        return harms

    def apply(self, allowed: float) -> tuple[int, int]:
        """Quantise the layers that save the most work for a drift of `allowed`. Returns how many, of how many."""
        total, count = 0.0, 0
        for name in sorted(self._layers, key=lambda name: self._harm[name] / self._plain[name].weight.numel()):
            if chosen := total + self._harm[name] <= allowed**2:
                total, count = total + self._harm[name], count + (name in self._work)
            self._model.backbone.set_submodule(name, (self._layers if chosen else self._plain)[name])
        return count, len(self._work)
