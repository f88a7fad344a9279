"""Layers that move fewer bytes, by casting nothing that need not be cast.

`LeanLayers` is for a frozen base under an adapter, and `HalfWeights` for full fine-tuning. Both change only the
`forward` of the stock modules, so parameters keep their names and the plain path is one switch away.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from finetune.fast.products import NF4_BLOCK, Frozen, adapted_product
from finetune.model.backbones.packed import PackedBackbone
from finetune.model.fp8 import Fp8Linear

# The backward pass of 8-bit products is faster from a transposed copy, which is kept up to this share of the card.
_SHARE_FOR_TRANSPOSED = 0.2


@cache
def _with_forward(stock: Any, forward: Callable[..., Tensor]) -> type[nn.Module]:
    """One class for all layers, so that one compilation serves them all."""
    return type(stock.__name__, (stock,), {"forward": forward})


class _Switch:
    """Gives some modules another `forward`, and the residual stream the type `stream`, while it is `on`."""

    def __init__(self, backbone: PackedBackbone, stream: torch.dtype = torch.float32) -> None:
        self._backbone, self._stream = backbone, stream
        self._swaps: list[tuple[nn.Module, type[nn.Module], type[nn.Module]]] = []
        self._on = False

    def _add(self, module: nn.Module, forward: Callable[..., Tensor], **attributes: object) -> None:
        self._swaps.append((module, type(module), _with_forward(type(module), forward)))  # type: ignore[arg-type]
        vars(module).update(attributes)

    @property
    def on(self) -> bool:
        return self._on

    @on.setter
    def on(self, wanted: bool) -> None:
        self._on = wanted
        for module, stock, lean in self._swaps:
            module.__class__ = lean if wanted else stock
        self._backbone.stream = self._stream if wanted else torch.float32


def _frozen_linear(self: Any, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2).to(self.lean_dtype)
    return adapted_product(rows, self.frozen).unflatten(0, inputs.shape[:-1])


def _adapted_linear(self: Any, inputs: Tensor) -> Tensor:
    rows, dropout = inputs.flatten(0, -2).to(self.lean_dtype), self.lora_dropout["default"]
    down = self.lora_A["default"].weight.to(rows.dtype)
    up = (self.lora_B["default"].weight * self.scaling["default"]).to(rows.dtype)
    dropped = dropout(rows) if self.training and isinstance(dropout, nn.Dropout) else None
    return adapted_product(rows, self.frozen, down, up, dropped).unflatten(0, inputs.shape[:-1])


def _layer_norm(self: Any, hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.layer_norm(hidden.to(self.gain.dtype), self.gain.shape, self.gain, self.shift, self.epsilon)


def _rms_norm(self: Any, hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return functional.rms_norm(hidden.to(self.gain.dtype), self.gain.shape, self.gain, self.epsilon)


def _frozen(base: Any, dtype: torch.dtype) -> Frozen | None:
    """None for a layer of another kind, as a checkpoint that came quantised may have."""
    # `.data` leaves behind bitsandbytes' tensor class, which the compiler cannot trace.
    weight, state = base.weight.data, getattr(base.weight, "quant_state", None)
    bias = None if base.bias is None else base.bias.data.to(dtype)
    if isinstance(base, Fp8Linear):
        return Frozen(weight, base.scales, bias, base.out_features)
    if state is None:
        return Frozen(weight, None, bias, base.out_features) if weight.dtype == dtype else None
    if (state.quant_type, state.blocksize, state.nested, weight.dtype) != ("nf4", NF4_BLOCK, False, torch.uint8):
        return None
    return Frozen(weight.view(-1, 1), state.absmax, bias, base.out_features)


def adapters_in(backbone: nn.Module) -> list[Any]:
    return [each for each in backbone.modules() if hasattr(each, "lora_B")]


class LeanLayers(_Switch):
    """Activations in `dtype`, and each frozen product as one operation with its adapter.

    The residual stream is in `dtype` too, except in fp16, whose range some decoders exceed.
    """

    def __init__(self, backbone: PackedBackbone, dtype: torch.dtype) -> None:
        super().__init__(backbone, torch.float32 if dtype == torch.float16 else dtype)
        self._dtype = dtype
        self.linears: list[Any] = []
        for layer in backbone.layers:
            self._cover(layer)

    def _cover(self, module: Any) -> None:
        kind, adapted = type(module).__name__, hasattr(module, "lora_B")
        if adapted or (isinstance(module, nn.Linear) and not module.weight.is_floating_point()):
            if frozen := _frozen(module.base_layer if adapted else module, self._dtype):
                self._add(module, _adapted_linear if adapted else _frozen_linear, frozen=frozen, lean_dtype=self._dtype)
                self.linears.append(module)
        elif kind.endswith(("LayerNorm", "RMSNorm")) and getattr(module, "weight", None) is not None:
            epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
            gain, shift = module.weight.data, getattr(module, "bias", None)
            if is_rms := kind.endswith("RMSNorm"):
                # Some families add 1 to the weight. What the norm makes of a large constant is its gain in any case.
                gain = module(torch.full_like(gain, 1024.0, dtype=torch.float32))
            gain, shift = gain.to(self._stream), None if shift is None else shift.data.to(self._stream)
            self._add(module, _rms_norm if is_rms else _layer_norm, gain=gain, shift=shift, epsilon=epsilon)
        else:
            for child in module.children():
                self._cover(child)

    @property
    def in_fp8(self) -> list[Any]:
        """The linear layers that can multiply in 8 bits, which takes widths that are multiples of 16."""
        held = (each for each in self.linears if each.frozen.weight.dtype == torch.int8)
        return [each for each in held if not any(size % 16 for size in each.frozen.weight.shape)]

    @property
    def eight_bit(self) -> bool:
        return any(each.frozen.eight_bit for each in self.linears)

    @eight_bit.setter
    def eight_bit(self, wanted: bool) -> None:
        weights = [each.frozen.weight for each in self.in_fp8]
        room = 0.0
        if wanted and self._backbone.training and weights and weights[0].is_cuda:
            room = _SHARE_FOR_TRANSPOSED * torch.cuda.mem_get_info(weights[0].device)[1]
        copied = sum(each.numel() for each in weights) <= room
        for linear, weight in zip(self.in_fp8, weights, strict=True):
            linear.frozen = linear.frozen._replace(
                eight_bit=wanted, transposed=weight.T.contiguous() if copied else None
            )


def _half_linear(self: Any, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, *self.halves)


def _hand_over(parameter: Any, half: Any) -> None:
    parameter.grad.add_(half.grad)
    half.grad = None


class HalfWeights(_Switch):
    """Linear layers read the optimizer's half-precision copy of their weights, which autocast would make in each pass.

    Its gradient is added to that of the float32 weight with no cast between. The results are those of autocast.
    """

    def __init__(self, backbone: PackedBackbone, copies: dict[Any, Tensor]) -> None:
        super().__init__(backbone)
        for module in (each for layer in backbone.layers for each in layer.modules()):
            if type(module) is nn.Linear and module.weight in copies:
                halves = [None if each is None else copies[each] for each in (module.weight, module.bias)]
                self._add(module, _half_linear, halves=tuple(halves))
                for parameter in module.parameters():
                    copies[parameter].requires_grad_()
                    copies[parameter].register_post_accumulate_grad_hook(partial(_hand_over, parameter))


def gradient_sources(backbone: nn.Module) -> list[tuple[Tensor, nn.Parameter]]:
    """Each tensor that a pass may differentiate, with the parameter that its gradient belongs to."""
    pairs: list[tuple[Tensor, nn.Parameter]] = [(each, each) for each in backbone.parameters() if each.requires_grad]
    for module in backbone.modules():
        pairs += zip(getattr(module, "halves", ()), module.parameters(recurse=False), strict=False)
    return pairs
